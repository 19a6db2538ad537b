import * as Context from "effect/Context"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { vi } from "vitest"
import type { JobError } from "../../src/errors/job.js"
import { UserExceptionWithTraceback } from "../../src/errors/worker.js"
import * as FileJournal from "../../src/layers/journal/FileJournal.js"
import { type JobEvent, Journal } from "../../src/services/Journal.js"

export const raised = (rank: number, summary = "ValueError: bad batch", traceback = `Traceback:\n${summary}`) =>
  new UserExceptionWithTraceback({ ranks: [rank], host: "a", summary, traceback })

export const started = (attempt: number, worldSize = 2): JobEvent => ({
  _tag: "AttemptStarted",
  attempt,
  worldSize,
  nodes: [{ host: "a", firstRank: 0, size: worldSize }]
})

export const failed = (attempt: number, error: JobError = raised(1), last = false): JobEvent => ({
  _tag: "AttemptDecided",
  attempt,
  verdict: {
    outcome: { _tag: "Failed", error, casualties: [0], retry: "policy", stacks: [], notes: [] },
    restartAfter: last ? null : Duration.zero
  }
})

export const succeeded = (attempt: number): JobEvent => ({
  _tag: "AttemptDecided",
  attempt,
  verdict: { outcome: { _tag: "Succeeded", results: [] }, restartAfter: null }
})

export const stopped = (attempt: number, hang?: string): JobEvent => ({
  _tag: "AttemptDecided",
  attempt,
  verdict: { outcome: { _tag: "Interrupted", signal: "SIGTERM", ...(hang && { hang }) }, restartAfter: null }
})

export const ended = (attempt: number): JobEvent => ({ _tag: "AttemptEnded", attempt })

/** Opens the folder for the length of the scope, and starts a job in it. */
export const open = Effect.fnUntraced(function* (options: FileJournal.Options) {
  const journal = Context.get(yield* Layer.build(FileJournal.layer(options)), Journal)
  const record = (...events: Array<JobEvent>) => Effect.forEach(events, journal.record, { discard: true })
  yield* record({ _tag: "JobStarted", runId: journal.runId })
  return { ...journal, record }
})

/** The run folder is written in the background. This waits until the expectation holds. */
export const eventually = <A>(check: () => A) =>
  Effect.promise(() => vi.waitFor(check, { timeout: 60_000, interval: 5 }))
