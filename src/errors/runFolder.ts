import * as Schema from "effect/Schema"
import { Ranks } from "./fields.js"

/** A run folder cannot be read or taken over. It comes before any attempt, and the folder is left as it was. */
export class RunFolderError extends Schema.TaggedError<RunFolderError>()("RunFolderError", {
  ranks: Ranks,
  /** The folder, or the file in it that is at fault. */
  path: Schema.String,
  reason: Schema.String
}) {
  override get message(): string {
    return `${this.path}: ${this.reason}`
  }
}
