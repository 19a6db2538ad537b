import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import { safeText } from "../views/terminal.js"
import * as Run from "./commands/run.js"
import { commands } from "./commands.js"
import { flushed, flushedOrStalled } from "./flush.js"

const complain = (message: string, status: number) =>
  Effect.sync(() => {
    if (message !== "") process.stderr.write(`regroup: ${safeText(message)}\n`)
    return status
  })

/** Runs a command line until its output is written, and succeeds with the exit status. */
export const main = (args: ReadonlyArray<string>): Effect.Effect<number> => {
  const named = commands.get(args[0] ?? "")
  const command = named ? Effect.flatMap(Effect.promise(named.load), ({ main }) => main(args.slice(1))) : Run.main(args)
  return command.pipe(
    Effect.as(0),
    Effect.catchAll((error) => complain(error.message ?? "", error._tag === "UsageError" ? 2 : error.status)),
    Effect.catchAllCause((cause) => complain(`this is a bug in Regroup: ${Cause.pretty(cause)}`, 1)),
    Effect.tap(named === undefined || args[0] === "run" ? flushedOrStalled : flushed)
  )
}
