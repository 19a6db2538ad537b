import { constants } from "node:os"
import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import * as Struct from "effect/Struct"
import { cutText } from "../../errors/cut.js"
import { JobError } from "../../errors/job.js"
import { type Category, categoryOf } from "../../errors/traits.js"
import type { JobEvent, JournalEntry } from "../../services/Journal.js"
import type { AttemptResult, RunResult, StoredFailure } from "./result.js"
import { formatVersion } from "./runFolder.js"

const signalNumbers: Readonly<Record<string, number | undefined>> = { ...constants.signals }

type JobEnded = Extract<JobEvent, { _tag: "JobEnded" }>

/** 0, 1, 2, or 128 + N for a job that signal N stopped. An interrupt with no signal counts as Ctrl-C. */
const exitCodeOf = ({ error, refusal, status }: JobEnded): number => {
  if (refusal !== undefined) return 2
  if (status !== "interrupted") return status === "succeeded" ? 0 : 1
  const signal = error?._tag === "JobInterruptedError" ? signalNumbers[error.signal] : undefined
  return 128 + (signal ?? constants.signals.SIGINT)
}

const encodeError = Schema.encodeEither(JobError)

const storedFailure = (error: JobError): StoredFailure => ({
  ...Object(cutText(Either.getOrUndefined(encodeError(error)))),
  _tag: error._tag,
  ranks: error.ranks,
  message: error.message,
  category: categoryOf(error)
})

const failureOf = ({ error, refusal, status }: JobEnded): StoredFailure | null => {
  if (refusal !== undefined)
    return { _tag: "UsageError", ranks: [], message: refusal, category: "user-code" satisfies Category }
  return error === undefined || status !== "failed" ? null : storedFailure(error)
}

/** This many of the latest attempts keep their tracebacks and every reporter. For the others, see the journal. */
const fullAttempts = 32
const maxReporters = 4096
const maxOldReporters = 4
const maxOldMessage = 500

const shorten = (text: string) =>
  text.length <= maxOldMessage ? text : `${text.slice(0, maxOldMessage - 1).replace(/[\ud800-\udbff]$/, "")}…`

const abridge = ({ failure, notes: _, reporters, ...rest }: AttemptResult): AttemptResult => ({
  ...rest,
  failure: failure && {
    _tag: failure._tag,
    ranks: failure.ranks,
    message: shorten(failure.message),
    category: failure.category
  },
  reporters: reporters?.slice(0, maxOldReporters)
})

const outcomes = { Succeeded: "succeeded", Failed: "failed", Resized: "resized", Interrupted: "interrupted" } as const

const running = { status: "running", exitCode: null, failure: null } as const

const iso = (at: number) => new Date(at).toISOString()

/** The events that change `result.json`. */
export const resultTags: ReadonlyArray<JobEvent["_tag"]> = [
  "JobStarted",
  "AttemptStarted",
  "RankStarted",
  "RankFailed",
  "LossDiverged",
  "LossRecovered",
  "AttemptDecided",
  "AttemptEnded",
  "JobEnded"
]

/** Whether it tells how a job's attempts ended. A later job that starts no attempt leaves that alone. */
export const hasOutcome = ({ attempts, status }: Pick<RunResult, "attempts" | "status">): boolean =>
  status !== "running" && attempts.length > 0

/** Folds entries into `result.json`. Hearing of an attempt again, as from another node, changes nothing. */
export class ResultBuilder {
  private head: Omit<RunResult, "attempts">
  private readonly attempts = new Map<number, AttemptResult>()
  /** Attempts are replaced rather than changed, so each one's text is made once. */
  private readonly texts = new WeakMap<AttemptResult, string>()
  private lastAt = 0
  nextAttempt = 0
  /** A job has begun after another's end, and has started no attempt. The outcome is still the other's. */
  isWaiting = false

  constructor(runId: string) {
    this.head = { version: formatVersion, runId, ...running }
  }

  /** Merges in the attempts of a stored file, which an earlier job or another node wrote. */
  merge(stored: RunResult): void {
    for (const theirs of stored.attempts) {
      const ours = this.attempts.get(theirs.attempt)
      const ahead = ours?.outcome && (!theirs.outcome || theirs.outcome === "lost")
      const reporters =
        (ours?.reporters?.length ?? 0) > (theirs.reporters?.length ?? 0) ? ours?.reporters : theirs.reporters
      const warm = theirs.warm || ours?.warm === true
      // Only the leader hears of a loss, and what it stored during the attempt may be out of date.
      const diverged = ours === undefined || theirs.outcome ? (ours?.diverged ?? theirs.diverged) : ours.diverged
      this.put({
        ...(ahead ? ours : theirs),
        diverged,
        warm,
        reporters,
        endedAt: theirs.endedAt ?? ours?.endedAt ?? null
      })
    }
  }

  apply(entry: JournalEntry): void {
    const known = "attempt" in entry && entry.attempt !== undefined ? this.attempts.get(entry.attempt) : undefined
    switch (entry._tag) {
      case "JobStarted":
        this.isWaiting = this.head.status !== "running" && this.attempts.size > 0
        if (!this.isWaiting) this.head = { ...this.head, ...running, runId: entry.runId }
        this.head = { ...this.head, ...Struct.pick(entry, "command", "schedulerId") }
        break
      case "AttemptStarted": {
        if (known !== undefined) break
        if (this.isWaiting) this.head = { ...this.head, ...running }
        this.isWaiting = false
        const { attempt, worldSize } = entry
        if (!entry.concurrent) this.close("lost", this.lastAt, attempt)
        const open = { endedAt: null, failure: null, casualties: [], outcome: null, reporters: [] }
        this.put({ attempt, worldSize, warm: false, startedAt: iso(entry.at), ...open })
        break
      }
      case "RankStarted":
        if (known?.warm === false && entry.warm) this.put({ ...known, warm: true })
        break
      case "Notice":
        // These ranks were forked, found a module stale, and have started again as new interpreters.
        if (known?.warm && entry.topic === "warm" && entry.ranks !== undefined) this.put({ ...known, warm: false })
        break
      case "RankFailed": {
        const { host, rank, summary } = entry
        const reporters = known?.reporters ?? []
        if (known !== undefined && reporters.length < maxReporters && !reporters.some((other) => other.rank === rank)) {
          this.put({ ...known, reporters: [...reporters, { rank, host, summary: shorten(summary) }] })
        }
        break
      }
      case "LossDiverged":
      case "LossRecovered":
        if (known !== undefined)
          this.put({ ...known, diverged: entry._tag === "LossDiverged" ? entry.summary : undefined })
        break
      case "AttemptDecided": {
        if (known === undefined) break
        const { outcome } = entry.verdict
        const failed = outcome._tag === "Failed" && {
          failure: storedFailure(outcome.error),
          casualties: outcome.casualties,
          ...(outcome.notes.length > 0 && { notes: outcome.notes.map(shorten) })
        }
        const hung = outcome._tag === "Interrupted" && outcome.hang !== undefined && { hung: shorten(outcome.hang) }
        this.put({ ...known, outcome: outcomes[outcome._tag], ...failed, ...hung })
        break
      }
      case "AttemptEnded":
        if (known?.endedAt === null) this.put({ ...known, endedAt: iso(entry.at) })
        break
      case "JobEnded":
        if (entry.concurrent || this.isWaiting) break
        this.head = { ...this.head, status: entry.status, exitCode: exitCodeOf(entry), failure: failureOf(entry) }
        this.close(entry.status === "interrupted" ? "interrupted" : "lost", entry.at)
        break
    }
    if (entry._tag !== "JobStarted") this.lastAt = entry.at
  }

  /** Ends the latest attempts, if a supervisor left them open. */
  close(outcome: "interrupted" | "lost", at = this.lastAt, before = Infinity): void {
    for (let n = Math.max(0, this.nextAttempt - fullAttempts); n < Math.min(before, this.nextAttempt); n++) {
      const open = this.attempts.get(n)
      if (open?.endedAt !== null) continue
      this.put({ ...open, outcome: open.outcome ?? outcome, endedAt: iso(Math.max(at, Date.parse(open.startedAt))) })
    }
  }

  /** How many attempts are kept in brief. */
  get oldAttempts(): number {
    return Math.max(0, this.attempts.size - fullAttempts)
  }

  get result(): RunResult {
    const attempts = [...this.attempts.values()].sort((a, b) => a.attempt - b.attempt)
    const { diverged, hung } = attempts.at(-1) ?? {}
    return { ...this.head, ...(hung && { hung }), ...(diverged && { diverged }), attempts }
  }

  /** JSON with one attempt a line. */
  get text(): string {
    const { attempts, ...head } = this.result
    const lines = attempts.map((attempt) => {
      const text = this.texts.get(attempt) ?? JSON.stringify(attempt)
      this.texts.set(attempt, text)
      return text
    })
    return `${JSON.stringify(head).slice(0, -1)},"attempts":[\n${lines.join(",\n")}\n]}\n`
  }

  private put(attempt: AttemptResult): void {
    const n = attempt.attempt
    if (n >= this.nextAttempt) {
      for (let aged = this.nextAttempt - fullAttempts; aged <= n - fullAttempts && aged < this.nextAttempt; aged++) {
        const old = this.attempts.get(aged)
        if (old !== undefined) this.attempts.set(aged, abridge(old))
      }
      this.nextAttempt = n + 1
    }
    this.attempts.set(n, n < this.nextAttempt - fullAttempts ? abridge(attempt) : attempt)
  }
}
