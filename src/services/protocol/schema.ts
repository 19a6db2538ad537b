import * as Schema from "effect/Schema"
import type * as SchemaAST from "effect/SchemaAST"

/** A Schema of the `@effect/schema` package, which `effect/Schema` replaced. */
interface OldSchema<A, I, R> {
  readonly [Schema.TypeId]?: never
  readonly Type: A
  readonly Encoded: I
  readonly Context: R
  readonly ast: { readonly _tag: SchemaAST.AST["_tag"] }
}

/** A Schema for a value that crosses between ranks, from `effect/Schema` or from the `@effect/schema` package. */
export type ValueSchema<A, I = A, R = never> = Schema.Schema<A, I, R> | OldSchema<A, I, R>

/**
 * Gives a Schema of the old `@effect/schema` package the type of `effect/Schema`, for a collective or a request's field.
 *
 * @example
 * ```ts
 * import * as Old from "@effect/schema/Schema"
 * import { Effect } from "effect"
 * import { Collective, launch, toSchema } from "effect-regroup"
 *
 * const worker = Effect.flatMap(Collective, (group) => group.allGather(toSchema(Old.BigInt), BigInt(group.rank)))
 * console.log((await Effect.runPromise(launch(worker, { worldSize: 2 })))[0]) // prints: [ 0n, 1n ]
 * ```
 */
export const toSchema = <A, I, R>(schema: ValueSchema<A, I, R>): Schema.Schema<A, I, R> =>
  // The two packages build the same tree, and their types for it differ only in the symbols that mark them.
  Schema.make(schema.ast as SchemaAST.AST)
