import * as Data from "effect/Data"

/** Bad usage or input. The message names the cause in a line or two, and the exit status is 2. */
export class UsageError extends Data.TaggedError("UsageError")<{ readonly message: string }> {}

/** Ends the command with a status other than 0, after printing the message if there is one. */
export class CommandFailed extends Data.TaggedError("CommandFailed")<{
  readonly status: number
  readonly message?: string
}> {}

export type CommandError = UsageError | CommandFailed
