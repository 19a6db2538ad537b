import * as Inspectable from "effect/Inspectable"
import * as Schema from "effect/Schema"

export const Rank = Schema.NonNegativeInt

/** The ranks to blame; empty if none. */
export const Ranks = Schema.Array(Rank)

/** One stack, and the ranks that share it. */
export const SharedStack = Schema.Struct({ ranks: Ranks, stack: Schema.String })
export type SharedStack = typeof SharedStack.Type

/** Where the ranks were, the blamed ones first. The error that a job fails with has them; one in its events has not. */
export const Stacks = Schema.optional(Schema.Array(SharedStack))

/** A duration, stored as milliseconds. */
export const Millis = Schema.DurationFromMillis

const toJson = (value: unknown): unknown => {
  try {
    const text = JSON.stringify(value, (_key, part: unknown) => {
      if (typeof part === "bigint") return `${part}`
      return part instanceof Error ? { ...part, name: part.name, message: part.message } : part
    })
    return text === undefined ? null : JSON.parse(text)
  } catch {
    return Inspectable.toStringUnknown(value, 0)
  }
}

/** Any value. It is kept as it is in memory, and as its nearest JSON form once encoded. */
export const AnyValue = Schema.transform(Schema.Unknown, Schema.Unknown, { decode: (json) => json, encode: toJson })
