/** Turns the arguments of `launch` and `start` into a job. */
import { resolve } from "node:path"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Schedule from "effect/Schedule"
import * as Stream from "effect/Stream"
import { isJobError, type JobError } from "../../errors/job.js"
import { InputError } from "../../errors/settings.js"
import { WorkerGroupStartupFailedError } from "../../errors/worker.js"
import { CheckpointStorage } from "../../layers/checkpoint-store/CheckpointStorage.js"
import { makeMemoryStorage } from "../../layers/checkpoint-store/memoryStorage.js"
import type { Subscriber } from "../../layers/journal/feed.js"
import * as LocalRendezvous from "../../layers/rendezvous/LocalRendezvous.js"
import { withWorkerLayer } from "../../layers/worker/workerLayer.js"
import { Collective } from "../../services/Collective.js"
import { Devices } from "../../services/Devices.js"
import { Rendezvous } from "../../services/Rendezvous.js"
import { WorkerGroup } from "../../services/WorkerGroup.js"
import type { Workers } from "../job/workers.js"
import { type Job, runJob } from "../job.js"
import { fiberGroup } from "./fibers.js"
import type { AnyOptions } from "./options.js"
import { decodeFailure, decodeResult, type LaunchError } from "./outcomes.js"
import { processesOf, type WorkerProgram } from "./program.js"
import { chooseSettings } from "./settings.js"

export type AnyWorker = Effect.Effect<unknown, unknown, unknown> | WorkerProgram

/** Checks the arguments, and gives the job that they describe. */
export const describeJob = Effect.fnUntraced(function* (worker: AnyWorker, options: AnyOptions) {
  const { devices, observe, readiness, restart, standby, workerGroup, workerLayer } = options
  const schedule = Schedule.isSchedule(restart) ? restart : undefined
  // A Schedule takes the place of the count, so the count's variable is not read.
  const chosen = yield* chooseSettings(schedule === undefined ? options : { ...options, restart: 0 })
  const inFibers = isEffect(worker)
  if (!inFibers && workerLayer !== undefined) {
    return yield* new InputError({ message: "a workerLayer cannot reach another process: give it to runWorker" })
  }
  if (chosen.recovery === "one-for-one" && options.rendezvous !== undefined) {
    const message =
      'recovery: "one-for-one" is for one node, and cannot be used with a rendezvous. Across nodes, use "in-place"'
    return yield* new InputError({ message })
  }
  yield* warnIfUnread(options)
  const oneProcess = inFibers && options.rendezvous === undefined
  // A group of one's own may run the ranks anywhere.
  const encoded = !oneProcess || (workerGroup !== undefined && (options.success ?? options.error) !== undefined)
  const typed = (error: JobError) => asLaunchError(encoded ? decodeFailure(error, options.error) : error)

  const workers: Workers<unknown> = inFibers
    ? {
        _tag: "Fibers",
        layer: (settings) =>
          fiberGroup(
            withWorkerLayer(worker, workerLayer),
            { ...settings, readiness, recovery: settings.recovery === "in-place" ? "in-place" : "restart" },
            encoded ? options : undefined
          )
      }
    : yield* processesOf(worker, options.output)
  const program = workers._tag === "Processes" ? workers.program._tag : undefined
  // With no folder for them, fibers that are the whole job keep their checkpoints in memory while it lasts.
  const inMemory = oneProcess && chosen.checkpoints.directory === undefined && chosen.runDir === undefined
  const settings = {
    ...chosen,
    runDir: chosen.runDir === undefined ? undefined : resolve(chosen.runDir),
    ...(inMemory && { checkpoints: { ...chosen.checkpoints, directory: "/(memory)" } }),
    // What fibers print does not pass through the supervisor.
    ...(inFibers && { outputTimeout: Duration.infinity }),
    ...(program === "Node" && standby !== undefined && { warm: standby ? ("on" as const) : ("off" as const) }),
    // A module or command may not use the GPUs at all, and must not fail for a faulty one unasked.
    ...(program !== "Python" && { noGpuCheck: true })
  }
  const storage = inMemory ? makeMemoryStorage() : yield* CheckpointStorage

  const decodeResults = (results: ReadonlyArray<unknown>) =>
    encoded || workerGroup !== undefined
      ? Effect.forEach(results, (result, rank) => decodeResult(result, options.success, rank))
      : Effect.succeed(results)

  const run = (live?: Pick<Job, "controls" | "onEntry">): Effect.Effect<ReadonlyArray<unknown>, unknown, unknown> =>
    runJob<unknown, unknown>({
      ...{ settings, workers, devices, workerGroup, ...live },
      rendezvous: options.rendezvous ?? LocalRendezvous.layer(inFibers ? {} : { master: { address: "127.0.0.1" } }),
      schedule: schedule && Schedule.mapInput(schedule, typed),
      observe,
      subscribers: chosen.runDir === undefined ? [] : [logWarnings]
    }).pipe(
      Effect.provideService(CheckpointStorage, storage),
      Effect.mapError((error) => (isJobError(error) ? typed(error) : asStartupFailure(error))),
      Effect.flatMap(decodeResults)
    )
  return { settings, typed, run }
}, Effect.mapError(asStartupFailure))

export type DescribedJob = Effect.Effect.Success<ReturnType<typeof describeJob>>

/** These layers compile when they are provided to `launch`, as any layer does, but only the options are read. */
const warnIfUnread = Effect.fnUntraced(function* (options: AnyOptions) {
  const { unsafeMap: provided } = yield* Effect.context()
  // A worker that launches a job finds its own job's layers there.
  if (provided.has(Collective.key)) return
  for (const [option, { key }] of [
    ["devices", Devices],
    ["workerGroup", WorkerGroup],
    ["rendezvous", Rendezvous]
  ] as const) {
    if (provided.has(key) && options[option] === undefined) {
      yield* Effect.logWarning(`the job does not use the ${key} in its context: give the layer as the option ${option}`)
    }
  }
})

/** A journal in memory logs its warnings itself. A run folder's only stores them. */
const logWarnings: Subscriber = Stream.runForEach((entry) =>
  entry._tag === "Notice" && entry.level === "warning" ? Effect.logWarning(entry.message) : Effect.void
)

function asStartupFailure(error: unknown): unknown {
  return error instanceof InputError ? new WorkerGroupStartupFailedError({ ranks: [], cause: error.message }) : error
}

const isEffect = (worker: AnyWorker): worker is Effect.Effect<unknown, unknown, unknown> => Effect.isEffect(worker)

/** With an unknown error type, either value of `expected` fits. TypeScript does not split a class by its field. */
const asLaunchError = (error: JobError) => error as LaunchError<unknown>
