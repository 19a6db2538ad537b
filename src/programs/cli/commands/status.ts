import * as Command from "@effect/cli/Command"
import * as Options from "@effect/cli/Options"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schedule from "effect/Schedule"
import { findRun } from "../../../layers/journal/runs.js"
import { openRun, type Run } from "../../views/run.js"
import { statusJson } from "../../views/statusJson.js"
import { statusText } from "../../views/statusText.js"
import { paintFor, safeLine } from "../../views/terminal.js"
import { displayPath } from "../../views/verdict.js"
import { UsageError } from "../exit.js"
import { print } from "../print.js"
import { runArgument } from "../runArgument.js"
import { subcommand } from "../subcommand.js"

const clearScreen = "\x1b[H\x1b[2J"

const status = Command.make(
  "status",
  {
    folder: runArgument,
    watch: Options.boolean("watch").pipe(Options.withDescription("Refresh every second until the job ends.")),
    json: Options.boolean("json").pipe(Options.withDescription("Print result.json with the live fields added."))
  },
  Effect.fnUntraced(
    function* ({ folder, json, watch }) {
      const directory = yield* findRun(Option.getOrUndefined(folder))
      const look = yield* openRun(directory)
      const render = (run: Run) => {
        if (json) return `${JSON.stringify(statusJson(run), undefined, watch ? undefined : 2)}\n`
        const text = statusText(run, displayPath(directory), paintFor(process.stdout))
        return !watch ? text : process.stdout.isTTY ? clearScreen + text : `${text}\n`
      }
      const show = Effect.flatMap(look, (run) =>
        Effect.map(print(render(run)), (read) => read && run.supervisor === "alive")
      )
      yield* Effect.repeat(show, { while: (more) => watch && more, schedule: Schedule.spaced("1 second") })
    },
    Effect.mapError(({ message }) => new UsageError({ message: safeLine(message) }))
  )
).pipe(Command.withDescription("Show whether a run is healthy, what broke, and what that cost."))

export const main = subcommand(status)
