import * as Schema from "effect/Schema"

/** A request got no answer, though no rank failed. It fails one `call`, and never an attempt. */
export class RequestError extends Schema.TaggedError<RequestError>()("RequestError", {
  /** The request's tag. */
  request: Schema.String,
  /**
   * - `Stopped`: the job has ended or is stopping, and no rank has begun the request.
   * - `Unknown`: no rank has a handler for it.
   * - `Encoding`: it or its answer does not fit its Schema, or is too large.
   * - `Interrupted`: its handler began and was cut short, as by a resize. Only here can a retry help.
   */
  reason: Schema.Literal("Stopped", "Unknown", "Encoding", "Interrupted"),
  detail: Schema.String
}) {
  override get message(): string {
    return `the request ${this.request} got no answer: ${this.detail}`
  }
}

/** The job was not resized, and runs on as it was. */
export class ResizeError extends Schema.TaggedError<ResizeError>()("ResizeError", {
  worldSize: Schema.Number,
  reason: Schema.String
}) {
  override get message(): string {
    return `the job cannot be resized to ${this.worldSize}: ${this.reason}`
  }
}
