import { existsSync } from "node:fs"
import { join } from "node:path"
import * as Command from "@effect/cli/Command"
import * as Options from "@effect/cli/Options"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { formatRanges, formatRanks } from "../../../errors/format.js"
import { liveAgents } from "../../../layers/journal/agents.js"
import { reading } from "../../../layers/journal/runFolder.js"
import { findRun } from "../../../layers/journal/runs.js"
import { namesIn } from "../../../layers/platform/files.js"
import { LogFile } from "../../views/logFile.js"
import { safeLine, safeText } from "../../views/terminal.js"
import { logsOf } from "../../views/verdict.js"
import { UsageError } from "../exit.js"
import { print } from "../print.js"
import { runArgument } from "../runArgument.js"
import { subcommand } from "../subcommand.js"

/** Whether a number is in a list such as `0,4-7`, or `all`. */
const readChoice = (flag: string, text: string) => {
  if (!/^(all|\d+(-\d+)?(,\d+(-\d+)?)*)$/.test(text))
    return new UsageError({ message: `${flag} must be a list such as 0,4-7, or all, not "${text}".` })
  const ranges = text.split(",").map((range) => range.split("-").map(Number))
  return Effect.succeed(
    (n: number) => text === "all" || ranges.some(([first = 0, last = first]) => first <= n && n <= last)
  )
}

const numbersIn = (folder: string, name: RegExp) =>
  namesIn(folder)
    .flatMap((entry) => name.exec(entry)?.[1] ?? [])
    .map(Number)
    .sort((a, b) => a - b)

const attemptsIn = (run: string) => numbersIn(run, /^attempt_(\d+)$/)
const ranksIn = (run: string, attempt: number) => numbersIn(logsOf(run, attempt), /^(\d+)$/)

const logs = Command.make(
  "logs",
  {
    folder: runArgument,
    rank: Options.text("rank").pipe(
      Options.withPseudoName("LIST"),
      Options.withDescription("Such as 0,4-7. By default, all."),
      Options.withDefault("all")
    ),
    attempt: Options.text("attempt").pipe(
      Options.withPseudoName("LIST"),
      Options.withDescription("Such as 0,2, or all. By default, the latest."),
      Options.optional
    ),
    stream: Options.choice("stream", ["stdout", "stderr"]).pipe(
      Options.withDescription("By default, both."),
      Options.optional
    ),
    tail: Options.integer("tail").pipe(
      Options.withPseudoName("N"),
      Options.withDescription("Only so many last lines of each log."),
      Options.optional
    ),
    follow: Options.boolean("follow").pipe(
      Options.withAlias("f"),
      Options.withDescription("Go on, through restarts, until the job ends.")
    )
  },
  Effect.fnUntraced(
    function* ({ attempt, folder, follow, rank, stream, tail }) {
      if (Option.exists(tail, (count) => count < 0))
        return yield* new UsageError({ message: "--tail must be 0 or more." })
      const run = yield* findRun(Option.getOrUndefined(folder))
      const latest = (yield* reading(run, () => attemptsIn(run))).at(-1) ?? 0
      const hasRank = yield* readChoice("--rank", rank)
      const hasAttempt = Option.isSome(attempt)
        ? yield* readChoice("--attempt", attempt.value)
        : (n: number) => n >= latest
      const streams = Option.match(stream, { onNone: () => ["stdout", "stderr"], onSome: (name) => [name] })
      const files = new Map<string, { readonly log: LogFile; readonly attempt: number; readonly rank: number }>()
      const namesAttempt = Option.exists(attempt, (text) => !/^\d+$/.test(text))

      const find = (lines: number | undefined) => {
        for (const attempt of attemptsIn(run).filter(hasAttempt))
          for (const rank of ranksIn(run, attempt).filter(hasRank))
            for (const path of streams.map((name) => join(logsOf(run, attempt, rank), `${name}.log`)))
              if (!files.has(path) && existsSync(path))
                files.set(path, { log: new LogFile(path, lines), attempt, rank })
      }

      for (let lines = Option.getOrUndefined(tail); ; lines = undefined) {
        // Asked before the logs are read, so that a job's last words are not missed.
        const isOver = !follow || (yield* liveAgents(run)).length === 0
        yield* reading(run, () => find(lines))
        const newest = [...files.values()].reduce((most, file) => Math.max(most, file.attempt), 0)
        for (const [path, { attempt, log, rank: from }] of files) {
          const names = [
            ...(namesAttempt || attempt > latest ? [`attempt ${attempt}`] : []),
            ...(/^\d+$/.test(rank) ? [] : [`rank ${from}`])
          ]
          const prefix = names.length === 0 ? "" : `[${names.join(", ")}] `
          const next = reading(path, () => log.next(isOver || attempt < newest))
          for (let some = yield* next; some !== undefined; some = yield* next) {
            if (!(yield* print(some.map((line) => `${prefix}${safeText(line)}\n`).join("")))) return
          }
        }
        if (isOver) break
        yield* Effect.sleep("250 millis")
      }
      if (files.size > 0) return
      const [attempts, ranks] = yield* reading(run, () => [attemptsIn(run), ranksIn(run, latest)] as const)
      const has =
        attempts.length === 0
          ? "none at all"
          : `those of ${attempts.length === 1 ? "attempt" : "attempts"} ${formatRanges(attempts)}, and the latest has ${formatRanks(ranks)}`
      return yield* new UsageError({ message: `${run} has no such logs. It has ${has}.` })
    },
    Effect.mapError(({ message }) => new UsageError({ message: safeLine(message) }))
  )
).pipe(Command.withDescription("Show the output of a run's ranks."))

export const main = subcommand(logs)
