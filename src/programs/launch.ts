import { resolve } from "node:path"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Schedule from "effect/Schedule"
import * as Stream from "effect/Stream"
import { isJobError, type JobError } from "../errors/job.js"
import { InputError } from "../errors/settings.js"
import { WorkerGroupStartupFailedError } from "../errors/worker.js"
import { CheckpointStorage } from "../layers/checkpoint-store/CheckpointStorage.js"
import { makeMemoryStorage } from "../layers/checkpoint-store/memoryStorage.js"
import type { Subscriber } from "../layers/journal/feed.js"
import * as LocalRendezvous from "../layers/rendezvous/LocalRendezvous.js"
import type { WorkerServices } from "../layers/worker/session.js"
import type { Journal } from "../services/Journal.js"
import { apart } from "./apart.js"
import type { Workers } from "./job/workers.js"
import { runJob } from "./job.js"
import { fiberGroup } from "./launch/fibers.js"
import type { FiberLaunchOptions, LaunchInputs, ProcessLaunchOptions } from "./launch/options.js"
import { decodeFailure, decodeResult, type LaunchError } from "./launch/outcomes.js"
import { processesOf, type WorkerProgram } from "./launch/program.js"
import { chooseSettings } from "./launch/settings.js"

/**
 * Runs an Effect as one fiber for each rank. It succeeds with the results in rank order, and fails with the root cause
 * of the last attempt.
 */
export function launch<A, E, R, AI = A, EI = E, RS = never, RO = never, EZ = never, RZ = never>(
  worker: Effect.Effect<A, E, R>,
  options?: LaunchInputs<E, RS, RO, EZ, RZ> & FiberLaunchOptions<NoInfer<A>, NoInfer<Exclude<E, JobError>>, AI, EI>
): Effect.Effect<ReadonlyArray<A>, LaunchError<E> | EZ, Exclude<R, WorkerServices> | RS | RO | Exclude<RZ, Journal>>
/**
 * Runs a module, Python script or command as one process for each rank. It succeeds with the results in rank order,
 * and fails with the root cause of the last attempt.
 */
export function launch<A = unknown, E = unknown, AI = A, EI = E, RS = never, RO = never, EZ = never, RZ = never>(
  worker: WorkerProgram,
  options?: LaunchInputs<E, RS, RO, EZ, RZ> & ProcessLaunchOptions<A, E, AI, EI>
): Effect.Effect<ReadonlyArray<A>, LaunchError<E> | EZ, RS | RO | Exclude<RZ, Journal>>
export function launch<R, RS, RO, EZ, RZ>(
  worker: Effect.Effect<unknown, unknown, R> | WorkerProgram,
  options: LaunchInputs<unknown, RS, RO, EZ, RZ> &
    FiberLaunchOptions<unknown, unknown, unknown, unknown> &
    ProcessLaunchOptions<unknown, unknown, unknown, unknown> = {}
): Effect.Effect<ReadonlyArray<unknown>, unknown, unknown> {
  return Effect.gen(function* () {
    const { observe, readiness, restart, standby } = options
    const schedule = Schedule.isSchedule(restart) ? restart : undefined
    // A Schedule takes the place of the count, so the count's variable is not read.
    const chosen = yield* chooseSettings(schedule === undefined ? options : { ...options, restart: 0 })
    const inFibers = isEffect(worker)
    const oneProcess = inFibers && options.rendezvous === undefined
    const typed = (error: JobError) => asLaunchError(oneProcess ? error : decodeFailure(error, options.error))

    const schemas = oneProcess ? undefined : options
    const workers: Workers<unknown> = inFibers
      ? { _tag: "Fibers", layer: (settings) => fiberGroup(worker, { ...settings, readiness }, schemas) }
      : yield* processesOf(worker)
    const program = workers._tag === "Processes" ? workers.program._tag : undefined
    // With no folder for them, fibers that are the whole job keep their checkpoints in memory while it lasts.
    const inMemory = oneProcess && chosen.checkpoints.directory === undefined && chosen.runDir === undefined

    const results = yield* runJob<EZ, unknown>({
      settings: {
        ...chosen,
        runDir: chosen.runDir === undefined ? undefined : resolve(chosen.runDir),
        ...(inMemory && { checkpoints: { ...chosen.checkpoints, directory: "/(memory)" } }),
        // What fibers print does not pass through the supervisor.
        ...(inFibers && { outputTimeout: Duration.infinity }),
        ...(program === "Node" && standby !== undefined && { warm: standby ? "on" : "off" }),
        // A module or command may not use the GPUs at all, and must not fail for a faulty one unasked.
        ...(program !== "Python" && { noGpuCheck: true })
      },
      workers,
      rendezvous: options.rendezvous ?? LocalRendezvous.layer(inFibers ? {} : { master: { address: "127.0.0.1" } }),
      schedule: schedule && Schedule.mapInput(schedule, typed),
      subscribers: [...(observe ? [observe] : []), ...(chosen.runDir === undefined ? [] : [logWarnings])]
    }).pipe(
      Effect.provideService(CheckpointStorage, inMemory ? makeMemoryStorage() : yield* CheckpointStorage),
      Effect.mapError((error) => (isJobError(error) ? typed(error) : error))
    )
    if (oneProcess) return results
    return yield* Effect.forEach(results, (result, rank) => decodeResult(result, options.success, rank))
  }).pipe(Effect.mapError(asStartupFailure), apart)
}

/** A journal in memory logs its warnings itself. A run folder's only stores them. */
const logWarnings: Subscriber = Stream.runForEach((entry) =>
  entry._tag === "Notice" && entry.level === "warning" ? Effect.logWarning(entry.message) : Effect.void
)

const asStartupFailure = (error: unknown) =>
  error instanceof InputError ? new WorkerGroupStartupFailedError({ ranks: [], cause: error.message }) : error

const isEffect = <R>(
  worker: Effect.Effect<unknown, unknown, R> | WorkerProgram
): worker is Effect.Effect<unknown, unknown, R> => Effect.isEffect(worker)

/** With an unknown error type, either value of `expected` fits. TypeScript does not split a class by its field. */
const asLaunchError = (error: JobError) => error as LaunchError<unknown>
