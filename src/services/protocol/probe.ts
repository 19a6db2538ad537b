import * as Schema from "effect/Schema"

/** Asks a worker where it is. */
export const StackRequest = Schema.TaggedStruct("StackRequest", {})

/** The answer to `StackRequest`: the stack as a person would read it, the innermost frame last. */
export const Stack = Schema.TaggedStruct("Stack", { text: Schema.String })

export const fromWorker = [Stack] as const
export const toWorker = [StackRequest] as const
