import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Run from "./commands/run.js"
import { commands } from "./commands.js"
import { safeText } from "./terminal.js"

const complain = (message: string, status: number) =>
  Effect.sync(() => {
    if (message !== "") process.stderr.write(`regroup: ${safeText(message)}\n`)
    return status
  })

/** How long a job's last output waits for a reader that has stalled. The run folder has all of it anyway. */
const patience = "5 seconds"

const flushed = Effect.forEach([process.stdout, process.stderr], (stream) =>
  Effect.async<void>((resume) => void stream.write("", () => resume(Effect.void)))
)

/** Runs a command line until its output is written, and succeeds with the exit status. */
export const main = (args: ReadonlyArray<string>): Effect.Effect<number> => {
  const named = commands.get(args[0] ?? "")
  const command = named ? Effect.flatMap(Effect.promise(named.load), ({ main }) => main(args.slice(1))) : Run.main(args)
  return command.pipe(
    Effect.as(0),
    Effect.catchAll((error) => complain(error.message ?? "", error._tag === "UsageError" ? 2 : error.status)),
    Effect.catchAllCause((cause) => complain(`this is a bug in Regroup: ${Cause.pretty(cause)}`, 1)),
    Effect.tap(named === undefined || args[0] === "run" ? Effect.timeoutOption(flushed, patience) : flushed)
  )
}
