/** The core's suite, with workers of Effect 4. It needs no particular test runner. */
import * as Effect3 from "effect/Effect"
import * as Schedule3 from "effect/Schedule"
import * as Stream3 from "effect/Stream"
import * as Clock from "effect4/Clock"
import * as Context from "effect4/Context"
import * as Data from "effect4/Data"
import * as Effect from "effect4/Effect"
import * as Record from "effect4/Record"
import * as References from "effect4/References"
import type * as Schedule from "effect4/Schedule"
import * as Schema from "effect4/Schema"
import type * as Stream from "effect4/Stream"
import type * as CoreLibrary from "../../index.js"
import * as Core from "../../testing.js"
import { dataToCore } from "../bridge/coreErrors.js"
import { withCoreDurations } from "../bridge/durations.js"
import { fromCore } from "../bridge/fromCore.js"
import { dataFromCore } from "../bridge/nativeErrors.js"
import { scheduleFromCore } from "../bridge/schedules.js"
import { streamToCore } from "../bridge/streams.js"
import { toCore } from "../bridge/toCore.js"
import type { JobError } from "../errors.js"
import type { JournalEntry } from "../events.js"
import type { WorkerServices } from "../services.js"
import type { ConformanceJob, ConformanceOptions as Options } from "../shapes.js"
import { BadBatch, NotesPort, workers } from "./workers.js"

export type { Options }

/** For `launch` and for the workers, wherever a failure has to be encoded. */
export const schemas: { readonly error: Schema.Codec<Error | string, unknown> } = {
  error: Schema.Union([BadBatch, Schema.String])
}

/** The options of `launch` that the suite sets. */
export interface JobOptions extends ConformanceJob {
  readonly restart?: number | Schedule.Schedule<unknown> | undefined
  readonly observe?: ((events: Stream.Stream<JournalEntry>) => Effect.Effect<unknown>) | undefined
}

/** Launches a job with these options, whose ranks each run `Conformance.worker(scenario)`. */
export type Launch<R = never> = (
  scenario: string,
  options: JobOptions
) => Effect.Effect<ReadonlyArray<unknown>, unknown, R>

export class ConformanceError extends Data.TaggedError("ConformanceError")<{
  readonly check: string
  readonly reason: string
}> {
  override get message(): string {
    return new Core.Conformance.ConformanceError({ check: this.check, reason: this.reason }).message
  }
}

export interface Check<R = never> {
  readonly name: string
  /** It takes real time, under `TestClock` too. */
  readonly run: Effect.Effect<void, ConformanceError, R>
}

/** What each rank runs. `scenario` is the text that the suite gave to the subject's `launch`. */
export const worker = (scenario: string): Effect.Effect<unknown, Error | string | JobError, WorkerServices> => {
  const [name, port] = scenario.split(":")
  const known = Record.keys(workers).find((key) => key === name)
  if (known === undefined) return Effect.die(new Error(`${JSON.stringify(scenario)} is not a scenario of the suite`))
  return Effect.provideService(workers[known], NotesPort, Number(port))
}

const optionsFromCore = ({ observe, restart, ...options }: Core.Conformance.JobOptions): JobOptions => ({
  // The suite's durations are numbers, or the core's.
  ...(dataFromCore(options) as ConformanceJob),
  restart: Schedule3.isSchedule(restart) ? scheduleFromCore(restart) : restart,
  observe:
    observe &&
    ((events) =>
      fromCore(observe(Stream3.map(streamToCore(events), (entry) => dataToCore(entry) as CoreLibrary.JournalEntry))))
})

/** The checks for the jobs that `launch` runs, as with a `workerLayer` of one's own. Their ranks must be on this machine. */
export const checks = <R = never>(launch: Launch<R>, options: Options = {}): ReadonlyArray<Check<R>> => {
  const launchForCore: Core.Conformance.Launch<R> = (scenario, given) =>
    Effect3.suspend(() =>
      toCore(Effect.provideService(launch(scenario, optionsFromCore(given)), References.MinimumLogLevel, "Error"))
    )
  return Core.Conformance.checks(launchForCore, withCoreDurations(options, "deadline", "timeout")).map(
    ({ name, run }) => ({
      name,
      run: fromCore(run).pipe(
        Effect.mapError(({ check, reason }) => new ConformanceError({ check, reason })),
        Effect.provideService(Clock.Clock, Context.get(Context.empty(), Clock.Clock))
      )
    })
  )
}
