/** One job of the conformance suite: how its worker is named, and what a check can learn of it. */
import * as assert from "node:assert/strict"
import { inspect } from "node:util"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Logger from "effect/Logger"
import * as LogLevel from "effect/LogLevel"
import * as Record from "effect/Record"
import type * as Schedule from "effect/Schedule"
import * as Stream from "effect/Stream"
import type { JobError } from "../../../errors/job.js"
import type { Subscriber } from "../../../layers/journal/feed.js"
import { summarize } from "../../../layers/worker/failure.js"
import type { WorkerServices } from "../../../layers/worker/session.js"
import type { JournalEntry } from "../../../services/Journal.js"
import { collectNotes, NotesPort } from "./notes.js"
import { type BadBatch, type WorkerName, workers } from "./workers.js"

/** The options of `launch` that the suite sets. */
export interface JobOptions {
  readonly worldSize?: number
  readonly restart?: number | Schedule.Schedule<unknown>
  readonly recovery?: "in-place"
  readonly monitorInterval?: Duration.DurationInput
  readonly hangWarn?: Duration.DurationInput
  readonly collectiveTimeout?: Duration.DurationInput
  readonly healthCheckTimeout?: Duration.DurationInput
  readonly shutdownTimeout?: Duration.DurationInput
  readonly observe?: Subscriber
}

/** Launches a job with these options, whose ranks each run `Conformance.worker(scenario)`. */
export type Launch<R = never> = (
  scenario: string,
  options: JobOptions
) => Effect.Effect<ReadonlyArray<unknown>, unknown, R>

export interface Job {
  /** Each runs the job, and fails the check if it ends the other way. */
  readonly results: Effect.Effect<ReadonlyArray<unknown>>
  readonly failure: Effect.Effect<unknown>
  /** What the workers have noted, sorted. */
  readonly notes: () => ReadonlyArray<string>
  readonly openConnections: () => number
  readonly events: <Tag extends JournalEntry["_tag"]>(tag: Tag) => ReadonlyArray<Extract<JournalEntry, { _tag: Tag }>>
}

export const makeJob = Effect.fnUntraced(function* (launch: Launch, name: WorkerName, options: JobOptions = {}) {
  const { notes, openConnections, port } = yield* collectNotes
  const entries: Array<JournalEntry> = []
  const observe = Stream.runForEach((entry: JournalEntry) => Effect.sync(() => entries.push(entry)))
  const run = launch(`${name}:${port}`, { worldSize: 3, observe, ...options }).pipe(
    Logger.withMinimumLogLevel(LogLevel.Error)
  )
  const job: Job = {
    results: Effect.catchAll(run, (error) => assert.fail(`the job should succeed, but: ${summarize(error)}`)),
    failure: Effect.catchAll(Effect.flip(run), (all) => assert.fail(`the job should fail, but gave ${inspect(all)}`)),
    notes,
    openConnections,
    events: (tag) => entries.filter((entry): entry is Extract<JournalEntry, { _tag: typeof tag }> => entry._tag === tag)
  }
  return job
})

/** What each rank runs. `scenario` is the text that the suite gave to the subject's `launch`. */
export const worker = (scenario: string): Effect.Effect<unknown, BadBatch | string | JobError, WorkerServices> => {
  const [name, port] = scenario.split(":")
  const known = Record.keys(workers).find((key) => key === name)
  if (known === undefined) return Effect.dieMessage(`${JSON.stringify(scenario)} is not a scenario of the suite`)
  const chosen: Effect.Effect<unknown, BadBatch | string | JobError, WorkerServices | NotesPort> = workers[known]
  return Effect.provideService(chosen, NotesPort, Number(port))
}
