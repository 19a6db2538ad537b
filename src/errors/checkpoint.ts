import * as Schema from "effect/Schema"
import { Ranks } from "./fields.js"

/** Stored checkpoints cannot be used. It is never retried. */
export class CheckpointManagerInitializationError extends Schema.TaggedError<CheckpointManagerInitializationError>()(
  "CheckpointManagerInitializationError",
  { ranks: Ranks, directory: Schema.String, reason: Schema.String, remedy: Schema.String }
) {
  override get message(): string {
    return `the checkpoints in ${this.directory} cannot be used: ${this.reason}. ${this.remedy}`
  }
}

/** A checkpoint could not be written or committed. Earlier ones are untouched. */
export class CheckpointWriteError extends Schema.TaggedError<CheckpointWriteError>()("CheckpointWriteError", {
  ranks: Ranks,
  step: Schema.Number,
  reason: Schema.String
}) {
  override get message(): string {
    return `the checkpoint of step ${this.step} was not saved: ${this.reason}`
  }
}

/** A file of an intact checkpoint could not be read, as when no writer saved one of that name. */
export class CheckpointReadError extends Schema.TaggedError<CheckpointReadError>()("CheckpointReadError", {
  ranks: Ranks,
  step: Schema.Number,
  reason: Schema.String
}) {
  override get message(): string {
    return `the checkpoint of step ${this.step} could not be read: ${this.reason}`
  }
}

export const CheckpointError = Schema.Union(
  CheckpointManagerInitializationError,
  CheckpointWriteError,
  CheckpointReadError
)
export type CheckpointError = typeof CheckpointError.Type
export const isCheckpointError: (value: unknown) => value is CheckpointError = Schema.is(CheckpointError)
