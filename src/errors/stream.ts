import * as Schema from "effect/Schema"
import { Millis, Ranks } from "./fields.js"
import { formatLimit, formatRanks } from "./format.js"

/** A device stream did not finish its work in time. */
export class StreamSyncTimeoutError extends Schema.TaggedError<StreamSyncTimeoutError>()("StreamSyncTimeoutError", {
  ranks: Ranks,
  timeout: Millis
}) {
  override get message(): string {
    const limit = formatLimit("the timeout of synchronize", this.timeout)
    return `the device stream of ${formatRanks(this.ranks)} did not finish. ${limit}`
  }
}

/** Work on a device stream failed, or the stream was closed. */
export class StreamSyncFailedError extends Schema.TaggedError<StreamSyncFailedError>()("StreamSyncFailedError", {
  ranks: Ranks,
  cause: Schema.String
}) {
  override get message(): string {
    return `the device stream of ${formatRanks(this.ranks)} failed: ${this.cause}`
  }
}

export const StreamError = Schema.Union(StreamSyncTimeoutError, StreamSyncFailedError)
export type StreamError = typeof StreamError.Type
export const isStreamError: (value: unknown) => value is StreamError = Schema.is(StreamError)
