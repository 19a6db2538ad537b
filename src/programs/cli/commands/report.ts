import { basename, dirname, join, resolve } from "node:path"
import * as Command from "@effect/cli/Command"
import * as Options from "@effect/cli/Options"
import { FileSystem } from "@effect/platform/FileSystem"
import * as Console from "effect/Console"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { refusal } from "../../../layers/journal/runFolder.js"
import { findRun } from "../../../layers/journal/runs.js"
import { pageFiles } from "../../../layers/platform/assets.js"
import { describeCause, readText } from "../../../layers/platform/files.js"
import { Details } from "../../views/report/details.js"
import { renderPage } from "../../views/report/page.js"
import { openRun } from "../../views/run.js"
import { safeLine } from "../../views/terminal.js"
import { displayPath } from "../../views/verdict.js"
import { UsageError } from "../exit.js"
import { runArgument } from "../runArgument.js"
import { subcommand } from "../subcommand.js"

const assets = Effect.map(Effect.suspend(pageFiles), ({ script, style }) => ({
  script: readText(script),
  style: readText(style)
}))

const report = Command.make(
  "report",
  {
    folder: runArgument,
    output: Options.text("output").pipe(
      Options.withAlias("o"),
      Options.withPseudoName("FILE"),
      Options.withDescription("By default, report.html in the run folder."),
      Options.optional
    )
  },
  Effect.fnUntraced(
    function* ({ folder, output }) {
      const directory = resolve(yield* findRun(Option.getOrUndefined(folder)))
      const file = resolve(Option.getOrElse(output, () => join(directory, "report.html")))
      if (file === join(directory, "result.json") || dirname(file) === join(directory, "events")) {
        return yield* refusal(file, "is part of the run's own record. Name another file.")
      }
      const details = new Details()
      const run = yield* Effect.flatten(openRun(directory, details.apply))
      const page = renderPage(run, details, basename(directory), yield* assets)
      const fs = yield* FileSystem
      yield* fs.makeDirectory(dirname(file), { recursive: true }).pipe(
        Effect.zipRight(fs.writeFileString(file, page)),
        Effect.mapError(({ cause }) => refusal(file, `cannot be written: ${describeCause(cause)}`))
      )
      if (run.damage !== undefined) yield* Console.error(`regroup: warning: ${safeLine(run.damage)}`)
      yield* Console.error(`regroup: wrote ${displayPath(file)}`)
    },
    Effect.mapError(({ message }) => new UsageError({ message: safeLine(message) }))
  )
).pipe(Command.withDescription("Write a run's timeline, goodput, metrics and verdicts as one HTML file."))

export const main = subcommand(report)
