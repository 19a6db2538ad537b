import * as Schema from "effect/Schema"
import { SpanIdentity } from "./telemetry.js"

/*
 * The messages of a worker's `Inbox`. A rank that serves is sent no more requests than it has room for, and replies to
 * each exactly once. Payloads are text that only the caller and the handler read.
 */

/** The rank takes up to `capacity` requests with these tags at a time. With 0 it takes no more. */
const Serving = Schema.TaggedStruct("Serving", { tags: Schema.Array(Schema.String), capacity: Schema.NonNegativeInt })

export const Request = Schema.TaggedStruct("Request", {
  id: Schema.Int,
  payload: Schema.String,
  /** The caller's span. */
  parent: Schema.optional(SpanIdentity)
})
export type Request = typeof Request.Type

/** The caller has been interrupted, so the handler should be too. */
const Cancel = Schema.TaggedStruct("Cancel", { id: Schema.Int })

export const Reply = Schema.TaggedStruct("Reply", {
  id: Schema.Int,
  /**
   * `Answered`: `text` holds the handler's success or failure. `Declined`: no handler has begun, so another rank may
   * have the request. Otherwise `text` says what went wrong.
   */
  outcome: Schema.Literal("Answered", "Declined", "Interrupted", "Encoding"),
  text: Schema.String
})
export type Reply = typeof Reply.Type

/** How many requests the rank has in hand, or null once it has stopped serving. Its own node tells the watchdog. */
const Load = Schema.TaggedStruct("Load", { requests: Schema.NullOr(Schema.NonNegativeInt) })

/** The rank wants to be told of a stop, and to be waited for. */
const WatchDrain = Schema.TaggedStruct("WatchDrain", {})

/** The rank should finish what it has in hand and return, within the grace period. No request follows. */
const Drain = Schema.TaggedStruct("Drain", { reason: Schema.Literal("stop", "resize") })

export const fromWorker = [Serving, Reply, Load, WatchDrain] as const
export const toWorker = [Request, Cancel, Drain] as const
