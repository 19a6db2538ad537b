/** `--on-event`: tells a command of the user's what happens to the job. */
import { spawn } from "node:child_process"
import { hostname } from "node:os"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import * as Stream from "effect/Stream"
import { plural } from "../../errors/format.js"
import type { JobError } from "../../errors/job.js"
import { categoryOf } from "../../errors/traits.js"
import type { Subscriber } from "../../layers/journal/feed.js"
import { inheritedEnvironment } from "../../layers/platform/secrets.js"
import { Journal, type JournalEntry } from "../../services/Journal.js"
import { safeLine } from "../views/terminal.js"

const limits = { seconds: 60, atOnce: 16, text: 2000, ranks: 256 }

/** A scheduler ends all of a job's processes with its last, so the hooks that still run get this long. */
const farewell = "2 seconds"

interface News {
  readonly event: "failure" | "restart" | "hang" | "diverged" | "end"
  readonly text: string
  readonly [field: string]: unknown
}

const ofError = (error: JobError) => ({
  error: error._tag,
  category: categoryOf(error),
  ranks: error.ranks.slice(0, limits.ranks)
})

/** Gives the news in each entry, if this is the node to tell it. */
const makeReader = () => {
  /** The node that told of the failure may be gone, so a restart waits for an event that only its leader records. */
  let restart: News | undefined
  /** What is amiss with the attempt, though it has not failed. */
  let troubles: { hung?: string; diverged?: string | undefined } = {}
  const takeRestart = () => {
    const news = restart
    restart = undefined
    return news
  }
  return (entry: JournalEntry): News | undefined => {
    switch (entry._tag) {
      case "AttemptStarted": {
        const { attempt, nodes, worldSize } = entry
        troubles = {}
        const text = `restarted as attempt ${attempt}, with ${plural(worldSize, "rank")}`
        restart = attempt === 0 ? undefined : { event: "restart", text, attempt, worldSize }
        return nodes.length === 1 ? takeRestart() : undefined
      }
      case "RankStarted":
        return entry.rank === 0 ? takeRestart() : undefined
      case "AttemptReady":
        return takeRestart()
      case "AttemptDecided": {
        const { attempt, echo, verdict } = entry
        const { outcome } = verdict
        if (outcome._tag === "Interrupted" && outcome.hang) troubles.hung = safeLine(outcome.hang, limits.text)
        if (echo || outcome._tag !== "Failed") return undefined
        const text = [
          `attempt ${attempt} failed: ${outcome.error.message.replace(/\.?$/, ".")}`,
          ...outcome.notes
        ].join(" ")
        return { event: "failure", text, attempt, ...ofError(outcome.error), restarts: verdict.restartAfter !== null }
      }
      case "Notice": {
        const { attempt, message: text, ranks = [], topic } = entry
        const isHang = topic === "hang" || topic === "silence"
        return isHang ? { event: "hang", text, attempt, ranks: ranks.slice(0, limits.ranks) } : undefined
      }
      case "LossDiverged":
        troubles.diverged = safeLine(entry.summary, limits.text)
        return { event: "diverged", text: entry.summary, attempt: entry.attempt, ranks: [entry.rank] }
      case "LossRecovered":
        troubles.diverged = undefined
        return undefined
      case "JobEnded": {
        const { echo, error, refusal, status } = entry
        const cause = error?.message ?? refusal
        const { diverged, hung } = troubles
        const how = {
          succeeded: `the job succeeded${diverged ? `, but ${diverged}` : ""}`,
          interrupted: `${cause ?? "the job was stopped"}${hung ? `, and was hung: ${hung}` : ""}${diverged ? `; ${diverged}` : ""}`,
          failed: `the job failed: ${cause ?? "with a defect"}`
        }
        return echo ? undefined : { event: "end", text: how[status], status, ...troubles, ...(error && ofError(error)) }
      }
      default:
        return undefined
    }
  }
}

const describeExit = (code: number | null) =>
  code === null
    ? `it was killed, as it is after ${limits.seconds} s`
    : `exit code ${code}${code === 127 ? ", which means that a program was not found" : ""}`

/**
 * Gives how the command failed, if it did. It is left running on an interrupt, and `timeout` ends it. It gets none of
 * Regroup's streams, whose readers would then wait for it.
 */
const run = (command: string, input: string) =>
  Effect.async<string | undefined>((resume) => {
    const child = spawn("timeout", ["-s", "KILL", `${limits.seconds}`, "/bin/sh", "-c", command], {
      env: inheritedEnvironment(),
      detached: true,
      stdio: ["pipe", "ignore", "ignore"]
    })
    child.on("error", ({ message }) => resume(Effect.succeed(message)))
    child.on("exit", (code) => resume(Effect.succeed(code === 0 ? undefined : describeExit(code))))
    // A command need not read its input.
    child.stdin?.on("error", () => {}).end(input)
    return Effect.sync(() => child.unref())
  })

export const hook = Effect.fnUntraced(function* (
  command: string,
  job: { readonly runDir: string | undefined; readonly schedulerId: string | undefined }
) {
  const { record, runId } = yield* Journal
  const read = makeReader()
  let warned = false
  const warn = (why: string) =>
    Effect.suspend(() => {
      if (warned) return Effect.void
      warned = true
      return record({
        _tag: "Notice",
        level: "warning",
        topic: "hook",
        message: `the --on-event command failed: ${why}`
      })
    })

  const subscriber: Subscriber = Effect.fnUntraced(function* (entries) {
    const running = yield* FiberSet.make<void, never>()
    const tell = Effect.fnUntraced(function* (news: News, at: number) {
      const isCrowded = news.event !== "end" && (yield* FiberSet.size(running)) >= limits.atOnce
      if (isCrowded) return yield* warn(`${limits.atOnce} are still running, so events are left out`)
      const text = safeLine(`${job.runDir ?? `run ${runId}`}: ${news.text}`, limits.text)
      const json = JSON.stringify({ version: 1, ...news, text, at: new Date(at), runId, ...job, host: hostname() })
      yield* FiberSet.run(
        running,
        Effect.flatMap(run(command, `${json}\n`), (failure) => (failure ? warn(failure) : Effect.void))
      )
    })
    yield* Stream.runForEach(entries, (entry) => {
      const news = read(entry)
      return news === undefined ? Effect.void : tell(news, entry.at)
    })
    yield* Effect.timeoutOption(FiberSet.awaitEmpty(running), farewell)
  }, Effect.scoped)
  return subscriber
})
