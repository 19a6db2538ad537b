/** Builds a job from its description and runs it. The command and `launch` differ only in how they describe it. */
import { join } from "node:path"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import { isJobError, type JobError } from "../errors/job.js"
import { InputError } from "../errors/settings.js"
import { Feed, follow, type Subscriber } from "../layers/journal/feed.js"
import * as MemorySnapshotStore from "../layers/snapshot-store/MemorySnapshotStore.js"
import { makeWatchdog } from "../layers/watchdog/watchdog.js"
import type { Devices } from "../services/Devices.js"
import { Journal, type JournalEntry } from "../services/Journal.js"
import type { Rendezvous } from "../services/Rendezvous.js"
import type { JobSettings } from "../services/Settings.js"
import { Watchdog } from "../services/Watchdog.js"
import type { WorkerGroup } from "../services/WorkerGroup.js"
import { describeCommand, schedulerIdOf } from "./job/about.js"
import { devicesLayer, type RankTable } from "./job/devices.js"
import { warnOfEdits } from "./job/editedScript.js"
import { type Controls, groupLayer } from "./job/group.js"
import { journalLayer, type RunIdentity, startMetrics } from "./job/journal.js"
import { observed } from "./job/observer.js"
import { type Workers, workersLayer } from "./job/workers.js"
import * as Restart from "./Restart.js"
import { runAttempts } from "./supervise.js"

export interface Job<E = never, R = never> {
  readonly settings: JobSettings
  readonly workers: Workers<R>
  readonly rendezvous: Layer.Layer<Rendezvous, E, R | Journal>
  /** The number of nodes may change. That restarts the job whatever its budget. */
  readonly elastic?: boolean | undefined
  /** Takes the place of the restart count, window and back-off in the settings. */
  readonly schedule?: Schedule.Schedule<unknown, JobError, R> | undefined
  /** Takes the place of `worldSize` in the settings. */
  readonly rankTable?: RankTable | undefined
  /** Each is built on the layer that the settings ask for, and may wrap it or replace it. */
  readonly devices?: Layer.Layer<Devices, E, R | Devices | Journal> | undefined
  readonly workerGroup?: Layer.Layer<WorkerGroup, E, R | WorkerGroup | Journal> | undefined
  readonly controls?: Controls | undefined
  /** Hears each event as it is recorded. */
  readonly onEntry?: ((entry: JournalEntry) => void) | undefined
  readonly identity?: RunIdentity | undefined
  /** Each reads the job's events, and may finish before the job returns. */
  readonly subscribers: ReadonlyArray<Subscriber<R>>
  /** A subscriber that the user wrote, whose defect ends the job. */
  readonly observe?: Subscriber<R> | undefined
}

const scheduleOf = ({ restart, restartBackoff, restartWindow }: JobSettings): Schedule.Schedule<unknown> => {
  const budget = Duration.isFinite(restartWindow) ? Restart.window(restart, restartWindow) : Restart.budget(restart)
  const pauses = Duration.isFinite(restartBackoff) && !Duration.isZero(restartBackoff)
  return pauses ? Schedule.intersect(budget, Restart.backoff({ max: restartBackoff })) : budget
}

const watchdogLayer = (settings: JobSettings, oneForOne: boolean, job: string | undefined) => {
  const { checkpoints, runDir } = settings
  const directory = checkpoints.directory ?? (runDir && join(runDir, "checkpoints"))
  return Layer.scoped(Watchdog, makeWatchdog(settings, { checkpoints: { ...checkpoints, directory, job }, oneForOne }))
}

const over = <S, E, R, E2, R2>(
  base: Layer.Layer<S, E, R>,
  own: Layer.Layer<S, E2, R2> | undefined
): Layer.Layer<S, E | E2, R | Exclude<R2, S>> => (own === undefined ? base : Layer.provide(own, base))

/** `supervise` records the end of a job. This records it for a job whose layers could not be built. */
const recordFailure = (error: unknown) =>
  Effect.flatMap(Journal, ({ record }) =>
    record({
      _tag: "JobEnded",
      status: "failed",
      error: isJobError(error) ? error : undefined,
      refusal: error instanceof InputError ? error.message : undefined
    })
  )

/** Succeeds with the ranks' results, once the workers have gone and the subscribers have finished. */
export const runJob = <E, R>(
  job: Job<E, R>
): Effect.Effect<ReadonlyArray<unknown>, JobError | InputError | E, Exclude<Exclude<R, Scope.Scope>, Journal | Feed>> =>
  Effect.gen(function* () {
    const { controls, schedule, settings, workers } = job
    const oneForOne = settings.recovery === "one-for-one"
    if (job.onEntry) yield* (yield* Feed).listen(job.onEntry)
    yield* Effect.forEach(job.subscribers, follow)
    const schedulerId = schedulerIdOf(process.env)
    if (settings.onEvent !== undefined) {
      const { hook } = yield* Effect.promise(() => import("./job/hook.js"))
      yield* follow(yield* hook(settings.onEvent, { runDir: settings.runDir, schedulerId }))
    }
    yield* startMetrics(settings.metricsPort)

    const restarts = {
      limit: schedule === undefined ? settings.restart : undefined,
      possible: schedule !== undefined || settings.restart !== 0 || job.elastic === true
    }
    if (workers._tag === "Processes" && restarts.possible) yield* follow(warnOfEdits(workers, yield* Journal))
    const about = {
      ...(workers._tag === "Processes" && { command: describeCommand(workers.program, workers.args) }),
      ...(schedulerId !== undefined && { schedulerId })
    }
    const devices = over(devicesLayer(settings, workers, job.rankTable, controls?.counted), job.devices)
    const group = over(workersLayer(settings, workers, restarts), job.workerGroup)
    const layers = Layer.mergeAll(
      Layer.provideMerge(MemorySnapshotStore.layer(), job.rendezvous),
      watchdogLayer(settings, oneForOne, job.identity?.job),
      groupLayer<E | JobError | InputError, R | Journal | Feed>({ devices, group }, oneForOne, controls)
    )
    const services = yield* Effect.tapError(Layer.build(layers), recordFailure)
    const options = { restart: schedule ?? scheduleOf(settings), shutdownTimeout: settings.shutdownTimeout }
    return yield* Effect.provide(runAttempts(options, { about, pauses: !oneForOne }), services)
  }).pipe(observed(job.observe), Effect.scoped, Effect.provide(journalLayer(job.settings.runDir, job.identity)))
