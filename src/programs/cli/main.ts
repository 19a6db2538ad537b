import { statSync } from "node:fs"
import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import { consoleStreams } from "../../layers/platform/console.js"
import { orNothing } from "../../layers/platform/files.js"
import { safeText } from "../views/terminal.js"
import * as Run from "./commands/run.js"
import { type CommandName, isCommandName, type Main } from "./commands.js"
import { flushed, flushedOrStalled } from "./flush.js"

/** Each command is loaded when it is named, so that none adds to the start-up time or memory of another. */
const loaders: Record<CommandName, () => Promise<{ readonly main: Main }>> = {
  run: () => import("./commands/run.js"),
  wrap: () => import("./commands/wrap.js"),
  demo: () => import("./commands/demo.js"),
  stacks: () => import("./commands/stacks.js"),
  status: () => import("./commands/status.js"),
  runs: () => import("./commands/runs.js"),
  logs: () => import("./commands/logs.js"),
  report: () => import("./commands/report.js"),
  checkpoints: () => import("./commands/checkpoints.js"),
  chaos: () => import("./commands/chaos.js"),
  "rank-table": () => import("./commands/rankTable.js"),
  doctor: () => import("./commands/doctor.js")
}

/** These words became commands after the first release, which ran a file of that name. */
const isProgram = (word: CommandName) =>
  ["runs", "logs", "wrap"].includes(word) && orNothing(() => statSync(word).isFile()) === true

const complain = (message: string, status: number) =>
  Effect.sync(() => {
    if (message !== "") consoleStreams().stderr.write(`regroup: ${safeText(message)}\n`)
    return status
  })

/** Runs a command line until its output is written, and succeeds with the exit status. */
export const main = (args: ReadonlyArray<string>): Effect.Effect<number> => {
  const [word = "", ...rest] = args
  const named = isCommandName(word) && !isProgram(word)
  const command = named ? Effect.flatMap(Effect.promise(loaders[word]), ({ main }) => main(rest)) : Run.main(args)
  return command.pipe(
    Effect.as(0),
    Effect.catchAll((error) => complain(error.message ?? "", error._tag === "UsageError" ? 2 : error.status)),
    Effect.catchAllCause((cause) => complain(`this is a bug in Regroup: ${Cause.pretty(cause)}`, 1)),
    Effect.tap(!named || word === "run" ? flushedOrStalled : flushed)
  )
}
