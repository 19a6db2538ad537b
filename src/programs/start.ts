import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { JobError } from "../errors/job.js"
import type { WorkerGroupStartupFailedError } from "../errors/worker.js"
import type { Journal } from "../services/Journal.js"
import { type AnyWorker, describeJob } from "./launch/job.js"
import type {
  AnyOptions,
  FiberLaunchOptions,
  LaunchInputs,
  NeedsOf,
  OwnLayers,
  ProcessLaunchOptions,
  WorkerLayer,
  WorkerNeeds
} from "./launch/options.js"
import type { WorkerProgram } from "./launch/program.js"
import { type Job, makeHandle } from "./start/handle.js"

/**
 * Starts a job as `launch` does, and gives a handle on it. The job runs until it ends or the scope closes.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { Inbox, start } from "effect-regroup"
 *
 * const program = Effect.gen(function* () {
 *   const job = yield* start(Effect.flatMap(Inbox, (inbox) => inbox.stopping), { recovery: "one-for-one", restart: 5 })
 *   yield* job.resize(3)
 *   console.log((yield* job.status).ranks.length) // prints: 3
 *   yield* job.stop
 * })
 * await Effect.runPromise(Effect.scoped(program))
 * ```
 */
export function start<
  A,
  E,
  R,
  AI = A,
  EI = E,
  RS = never,
  RO = never,
  EZ = never,
  RZ = never,
  ED = never,
  RD = never,
  EG = never,
  RG = never,
  S = never,
  EW = never,
  RW = never
>(
  worker: Effect.Effect<A, E, R>,
  options?: LaunchInputs<E | EW, RS, RO, EZ, RZ> &
    FiberLaunchOptions<NoInfer<A>, NoInfer<Exclude<E | EW, JobError>>, AI, EI> &
    OwnLayers<ED, RD, EG, RG> &
    WorkerLayer<S, EW, RW>
): Effect.Effect<
  Job<A, E | EW, EZ | ED | EG>,
  WorkerGroupStartupFailedError,
  Scope.Scope | WorkerNeeds<R, S, RW> | RS | RO | Exclude<RZ, Journal> | NeedsOf<RD, RG>
>
/** The same for a module, Python script or command, with one process for each rank. */
export function start<
  A = unknown,
  E = unknown,
  AI = A,
  EI = E,
  RS = never,
  RO = never,
  EZ = never,
  RZ = never,
  ED = never,
  RD = never,
  EG = never,
  RG = never
>(
  worker: WorkerProgram,
  options?: LaunchInputs<E, RS, RO, EZ, RZ> & ProcessLaunchOptions<A, E, AI, EI> & OwnLayers<ED, RD, EG, RG>
): Effect.Effect<
  Job<A, E, EZ | ED | EG>,
  WorkerGroupStartupFailedError,
  Scope.Scope | RS | RO | Exclude<RZ, Journal> | NeedsOf<RD, RG>
>
export function start(worker: AnyWorker, options: AnyOptions = {}): Effect.Effect<unknown, unknown, unknown> {
  return Effect.flatMap(describeJob(worker, options), makeHandle)
}
