import { existsSync } from "node:fs"
import { basename, resolve } from "node:path"
import * as Args from "@effect/cli/Args"
import * as Command from "@effect/cli/Command"
import * as Options from "@effect/cli/Options"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { formatDuration } from "../../../errors/format.js"
import { goodputShare } from "../../../layers/journal/goodput.js"
import { defaultRunsFolder, listRuns } from "../../../layers/journal/runs.js"
import { aligned } from "../../views/columns.js"
import { openRun, type Run } from "../../views/run.js"
import { goodputJson } from "../../views/statusJson.js"
import { safeLine } from "../../views/terminal.js"
import { clockTime, headlineOf } from "../../views/words.js"
import { UsageError } from "../exit.js"
import { print } from "../print.js"
import { subcommand } from "../subcommand.js"

const header = ["RUN", "STARTED", "RAN", "OUTCOME", "ATTEMPTS", "GOODPUT", "JOB", "COMMAND"]

const describe = (path: string, run: Run) => {
  const { attempts, command = null, exitCode, failure, schedulerId = null, status } = run.result
  const startedAt = attempts[0]?.startedAt ?? null
  const outcome = headlineOf(run).word
  const category = failure?.category ?? null
  const facts = { startedAt, outcome, status, exitCode, category, attempts: attempts.length, schedulerId, command }
  return {
    json: { path, ...facts, goodput: goodputJson(run.goodput) },
    cells: [
      startedAt === null ? "-" : clockTime(startedAt),
      formatDuration(run.goodput.wall),
      category === null ? outcome : `${outcome} (${category})`,
      `${attempts.length}`,
      goodputShare(run.goodput),
      schedulerId ?? "-",
      command ?? "-"
    ]
  }
}

/** One damaged run does not hide the others. */
const entryOf = (path: string) =>
  Effect.match(Effect.flatten(openRun(path)), {
    onSuccess: (run) => describe(path, run),
    onFailure: ({ message }) => ({
      json: { path, outcome: "unreadable", reason: message },
      cells: ["-", "-", "unreadable", "-", "-", "-", `(${message})`]
    })
  })

const runs = Command.make(
  "runs",
  {
    folder: Args.text({ name: "FOLDER" }).pipe(Args.withDescription("By default, .regroup."), Args.optional),
    json: Options.boolean("json").pipe(Options.withDescription("Print an array with an object for each run."))
  },
  Effect.fnUntraced(function* ({ folder, json }) {
    const place = Option.getOrElse(folder, () => defaultRunsFolder)
    if (Option.isSome(folder) && !existsSync(place))
      return yield* new UsageError({ message: `${safeLine(place)}: no such folder.` })
    const paths = yield* Effect.mapError(
      listRuns(place),
      ({ message }) => new UsageError({ message: safeLine(message) })
    )
    const entries = yield* Effect.forEach(paths, entryOf)
    const objects = entries.map((entry) => entry.json)
    const rows = entries.map(({ cells, json }) =>
      [basename(resolve(json.path)), ...cells].map((cell) => safeLine(cell, 200))
    )
    const text = rows.length === 0 ? `No run is in ${safeLine(place)}.` : aligned([header, ...rows]).join("\n")
    yield* print(`${json ? JSON.stringify(objects, undefined, 2) : text}\n`)
  })
).pipe(Command.withDescription("List the runs in a folder, the newest first."))

export const main = subcommand(runs)
