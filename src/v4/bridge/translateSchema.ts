import * as Option3 from "effect/Option"
import * as Schema3 from "effect/Schema"
import type * as AST3 from "effect/SchemaAST"
import * as Schema from "effect4/Schema"
import * as SchemaGetter from "effect4/SchemaGetter"
import { AnyValue, Millis } from "../../errors/fields.js"

type Codec = Schema.Codec<unknown, unknown>

const leaves = new Map<AST3.AST, Codec>([
  [Millis.ast, Schema.DurationFromMillis],
  [Schema3.Int.ast, Schema.Int],
  [Schema3.NonNegativeInt.ast, Schema.Int.check(Schema.isGreaterThanOrEqualTo(0))],
  [
    AnyValue.ast,
    Schema.Unknown.pipe(
      Schema.decode({
        decode: SchemaGetter.passthrough(),
        encode: SchemaGetter.transform((value) => Schema3.encodeSync(AnyValue)(value))
      })
    )
  ]
])

/** The fields of a class. */
export const structOf = (ast: AST3.AST): AST3.TypeLiteral => {
  if (ast._tag === "Transformation" && ast.from._tag === "TypeLiteral") return ast.from
  throw new Error(`${ast} is not a class`)
}

export const translateFields = (ast: AST3.TypeLiteral): Record<string, Codec> =>
  Object.fromEntries(
    ast.propertySignatures.map(({ isOptional, name, type }) => {
      const field = translateSchema(type)
      return [name, isOptional ? Schema.optionalKey(field) : field]
    })
  )

/** One of the core's own Schemas as Effect 4's. It knows only what those use, and throws at anything else. */
const translateSchema = (ast: AST3.AST): Codec => {
  const known = leaves.get(ast)
  if (known !== undefined) return known
  switch (ast._tag) {
    case "StringKeyword":
      return Schema.String
    case "NumberKeyword":
      return Schema.Number
    case "BooleanKeyword":
      return Schema.Boolean
    case "UndefinedKeyword":
      return Schema.Undefined
    case "UnknownKeyword":
      return Schema.Unknown
    case "Literal":
      return ast.literal === null ? Schema.Null : Schema.Literal(ast.literal)
    case "Union":
      return Schema.Union(ast.types.map(translateSchema))
    case "Refinement":
      return translateSchema(ast.from).check(Schema.makeFilter((value) => Option3.isNone(ast.filter(value, {}, ast))))
    case "TupleType": {
      const [item] = ast.rest
      if (item !== undefined && ast.elements.length === 0) return Schema.Array(translateSchema(item.type))
      break
    }
    case "TypeLiteral": {
      const [entry] = ast.indexSignatures
      if (entry === undefined) return Schema.Struct(translateFields(ast))
      if (ast.propertySignatures.length === 0) return Schema.Record(Schema.String, translateSchema(entry.type))
    }
  }
  throw new Error(`effect-regroup/v4 cannot translate the Schema ${ast}`)
}
