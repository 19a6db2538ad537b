import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Option from "effect/Option"
import * as Schedule from "effect/Schedule"
import type { JobError } from "../errors/job.js"
import { CheckpointStorage } from "../layers/checkpoint-store/CheckpointStorage.js"
import type { CheckpointOptions } from "../layers/checkpoint-store/options.js"
import * as FixedDevices from "../layers/devices/FixedDevices.js"
import { follow, type Subscriber } from "../layers/journal/feed.js"
import { borrowJournal, makeJournal } from "../layers/journal/recorder.js"
import * as LocalRendezvous from "../layers/rendezvous/LocalRendezvous.js"
import * as RuleWatchdog from "../layers/watchdog/RuleWatchdog.js"
import type { Readiness, WorkerServices } from "../layers/worker/session.js"
import { Journal } from "../services/Journal.js"
import type { Rendezvous } from "../services/Rendezvous.js"
import type { Timeouts } from "../services/Settings.js"
import type { RecoveryMode } from "../services/survivors.js"
import { apart } from "./apart.js"
import { readCheckpoints } from "./launch/checkpoints.js"
import { fiberGroup } from "./launch/fibers.js"
import { decodeFailure, decodeResult, type LaunchError, type Schemas } from "./launch/outcomes.js"
import { processGroup, type WorkerProgram } from "./launch/program.js"
import { readMaxRestarts, readRecovery, readSettings, readWorldSize } from "./launch/settings.js"
import * as Restart from "./Restart.js"
import { supervise } from "./supervise.js"

/** `E` is the worker's error. The other parameters are what the options themselves need, or can fail with. */
export interface LaunchOptions<E = unknown, RS = never, RO = never, EZ = never, RZ = never> extends Timeouts {
  /** The number of ranks on this node. By default `REGROUP_WORLD_SIZE`, or 1. */
  readonly worldSize?: number | undefined
  /** A number of restarts, or a Schedule that gets each root cause. By default `REGROUP_MAX_RESTARTS`, or none. */
  readonly restart?: number | Schedule.Schedule<unknown, NoInfer<LaunchError<E>>, RS> | undefined
  /** `in-place`: survivors keep their processes and retained layers, and only lost ranks are replaced. */
  readonly recovery?: RecoveryMode | undefined
  /** Where checkpoints go, and which are kept. Without a `directory`, fibers keep theirs in memory. */
  readonly checkpoints?: CheckpointOptions | undefined
  /** How this node meets the others. By default it is the only one. */
  readonly rendezvous?: Layer.Layer<Rendezvous, EZ, RZ> | undefined
  /** Runs beside the job with its events. The stream ends with the job, and `launch` lets the observer finish. */
  readonly observe?: Subscriber<RO> | undefined
}

/** Fibers need the Schemas only with a `rendezvous`, for results and failures that come from other nodes. */
export interface FiberLaunchOptions<A, E, AI = A, EI = E> extends Schemas<A, E, AI, EI> {
  /** `manual`: each worker calls `monitor.ready` itself. By default it is ready once its Effect has started. */
  readonly readiness?: Readiness | undefined
}

export interface ProcessLaunchOptions<A, E, AI = A, EI = E> extends Schemas<A, E, AI, EI> {
  /** Whether a module's next processes are started ahead of a restart. By default they are, if restarts are allowed. */
  readonly standby?: boolean | undefined
}

/**
 * Runs an Effect as one fiber for each rank. It succeeds with the results in rank order, and fails with the root cause
 * of the last attempt.
 */
export function launch<A, E, R, AI = A, EI = E, RS = never, RO = never, EZ = never, RZ = never>(
  worker: Effect.Effect<A, E, R>,
  options?: LaunchOptions<E, RS, RO, EZ, RZ> & FiberLaunchOptions<NoInfer<A>, NoInfer<Exclude<E, JobError>>, AI, EI>
): Effect.Effect<ReadonlyArray<A>, LaunchError<E> | EZ, Exclude<R, WorkerServices> | RS | RO | Exclude<RZ, Journal>>
/**
 * Runs a module or command as one process for each rank. It succeeds with the results in rank order, and fails with
 * the root cause of the last attempt.
 */
export function launch<A = unknown, E = unknown, AI = A, EI = E, RS = never, RO = never, EZ = never, RZ = never>(
  worker: WorkerProgram,
  options?: LaunchOptions<E, RS, RO, EZ, RZ> & ProcessLaunchOptions<A, E, AI, EI>
): Effect.Effect<ReadonlyArray<A>, LaunchError<E> | EZ, RS | RO | Exclude<RZ, Journal>>
export function launch<R, RS, RO, EZ, RZ>(
  worker: Effect.Effect<unknown, unknown, R> | WorkerProgram,
  options: LaunchOptions<unknown, RS, RO, EZ, RZ> &
    FiberLaunchOptions<unknown, unknown, unknown, unknown> &
    ProcessLaunchOptions<unknown, unknown, unknown, unknown> = {}
): Effect.Effect<ReadonlyArray<unknown>, unknown, unknown> {
  return Effect.gen(function* () {
    const settings = yield* readSettings(options)
    const worldSize = yield* readWorldSize(options.worldSize)
    const policy = Schedule.isSchedule(options.restart) ? options.restart : yield* readMaxRestarts(options.restart)
    const schedule = typeof policy === "number" ? Restart.budget(policy) : policy
    const inFibers = isEffect(worker)
    const oneProcess = inFibers && options.rendezvous === undefined
    const typed = (error: JobError) => asLaunchError(oneProcess ? error : decodeFailure(error, options.error))

    const given = yield* Effect.serviceOption(Journal)
    const journal = yield* Option.match(given, { onNone: () => makeJournal(), onSome: borrowJournal })
    if (options.observe !== undefined) yield* Effect.provide(follow(options.observe), journal)

    const { readiness } = options
    const recovery = yield* readRecovery(options.recovery)
    const { monitorInterval, shutdownTimeout } = settings
    const group = inFibers
      ? fiberGroup(worker, { readiness, recovery, monitorInterval, shutdownTimeout }, oneProcess ? undefined : options)
      : processGroup(worker, {
          inPlace: recovery === "in-place",
          standby: options.standby ?? policy !== 0,
          grace: shutdownTimeout,
          maxRestarts: typeof policy === "number" ? policy : undefined
        })
    const rendezvous = options.rendezvous ?? LocalRendezvous.layer(inFibers ? {} : { master: { address: "127.0.0.1" } })
    const { checkpoints, storage } = yield* readCheckpoints(options.checkpoints, oneProcess)
    const watchdog = RuleWatchdog.layer({ ...settings, checkpoints })

    const results = yield* supervise({ restart: Schedule.mapInput(schedule, typed), shutdownTimeout }).pipe(
      Effect.mapError(typed),
      Effect.provide(Layer.mergeAll(group, rendezvous, watchdog, FixedDevices.layer(worldSize))),
      Effect.provideService(CheckpointStorage, storage),
      Effect.provide(journal)
    )
    if (oneProcess) return results
    return yield* Effect.forEach(results, (result, rank) => decodeResult(result, options.success, rank))
  }).pipe(Effect.scoped, apart)
}

const isEffect = <R>(
  worker: Effect.Effect<unknown, unknown, R> | WorkerProgram
): worker is Effect.Effect<unknown, unknown, R> => Effect.isEffect(worker)

/** With an unknown error type, either value of `expected` fits. TypeScript does not split a class by its field. */
const asLaunchError = (error: JobError) => error as LaunchError<unknown>
