/** Effect 4 encodes an Option or a Duration as itself, and `structuredClone` would strip those of their classes. */
import * as Predicate from "effect4/Predicate"
import * as Schema from "effect4/Schema"
import type * as SchemaAST from "effect4/SchemaAST"

const partsOf = (ast: SchemaAST.AST): ReadonlyArray<SchemaAST.AST> => {
  switch (ast._tag) {
    case "Arrays":
      return [...ast.elements, ...ast.rest]
    case "Objects":
      return [...ast.propertySignatures, ...ast.indexSignatures].map(({ type }) => type)
    case "Union":
      return ast.types
    case "Suspend":
      return [ast.thunk()]
    default:
      return []
  }
}

const idOf = ({ annotations }: SchemaAST.AST) =>
  Predicate.hasProperty(annotations?.representation, "id") ? annotations.representation.id : undefined

const copied = new Set([Schema.Date, Schema.RegExp, Schema.Uint8Array].map(({ ast }) => idOf(ast)))

/** Whether it holds a class that has no plain form but JSON. */
const needsJson = (root: SchemaAST.AST) => {
  const all = new Set([root])
  for (const ast of all) {
    if (ast._tag === "Declaration" && ast.annotations?.toCodecJson !== undefined && !copied.has(idOf(ast))) return true
    // A recursive Schema may make itself anew at each level.
    if (all.size < 10_000) for (const part of partsOf(ast)) all.add(part)
  }
  return false
}

/** JSON is the second choice, since it refuses a typed array and much of what `Schema.Unknown` may hold. */
export const inPlainForm = <A, RD, RE>(schema: Schema.Codec<A, unknown, RD, RE>): Schema.Codec<A, unknown, RD, RE> => {
  const iso = Schema.toCodecIso(Schema.toEncoded(schema))
  return needsJson(Schema.toEncoded(iso).ast) ? Schema.toCodecJson(schema) : iso.pipe(Schema.decodeTo(schema))
}
