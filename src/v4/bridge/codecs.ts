import * as Effect3 from "effect/Effect"
import * as Either3 from "effect/Either"
import * as ParseResult3 from "effect/ParseResult"
import * as Schema3 from "effect/Schema"
import type * as AST3 from "effect/SchemaAST"
import type * as Effect from "effect4/Effect"
import * as Exit from "effect4/Exit"
import * as Schema from "effect4/Schema"
import { errorFromCore } from "./nativeErrors.js"
import { inPlainForm } from "./plainForm.js"
import { toCore } from "./toCore.js"

const isExit = <A, E, R>(effect: Effect.Effect<A, E, R>): effect is Exit.Exit<A, E> => Exit.isExit(effect)

const forCore =
  <A, R>(parse: (input: unknown) => Effect.Effect<A, Schema.SchemaError, R>) =>
  (input: unknown, _options: unknown, ast: AST3.AST): Effect3.Effect<A, ParseResult3.ParseIssue, R> => {
    const parsed = parse(errorFromCore(input))
    // Most Schemas have their answer at once, and need no fiber.
    if (isExit(parsed) && parsed._tag === "Success") return Either3.right(parsed.value)
    return Effect3.mapError(toCore(parsed), ({ message }) => new ParseResult3.Type(ast, input, message))
  }

/** Effect 4 has said what is wrong, and the core would put a tree of its own around that. */
const message = (issue: ParseResult3.ParseIssue) => ({
  message: (issue._tag === "Transformation" && issue.issue._tag === "Type" && issue.issue.message) || "it does not fit",
  override: true
})

const made = new WeakMap<Schema.Top, unknown>()

/** A user's Schema as one of the core's. */
export function schemaToCore<A, RD, RE>(schema: Schema.Codec<A, unknown, RD, RE>): Schema3.Schema<A, unknown, RD | RE>
export function schemaToCore(schema: Schema.Codec<unknown, unknown, unknown, unknown>): unknown {
  if (!made.has(schema)) {
    const codec = inPlainForm(schema)
    const steps = {
      decode: forCore(Schema.decodeUnknownEffect(codec)),
      encode: forCore(Schema.encodeUnknownEffect(codec))
    }
    made.set(schema, Schema3.transformOrFail(Schema3.Unknown, Schema3.Unknown, steps).annotations({ message }))
  }
  return made.get(schema)
}
