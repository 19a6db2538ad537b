import * as Effect from "effect/Effect"
import type { JobError } from "../errors/job.js"
import type { Journal } from "../services/Journal.js"
import { apart } from "./apart.js"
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
import type { LaunchError } from "./launch/outcomes.js"
import type { WorkerProgram } from "./launch/program.js"

/**
 * Runs an Effect as one fiber for each rank. It succeeds with the results in rank order, and fails with the root cause
 * of the last attempt.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { Collective, launch } from "effect-regroup"
 *
 * const worker = Effect.flatMap(Collective, (group) => group.allReduce(group.rank))
 * console.log(await Effect.runPromise(launch(worker, { worldSize: 3, restart: 2 }))) // prints: [ 3, 3, 3 ]
 * ```
 */
export function launch<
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
  ReadonlyArray<A>,
  LaunchError<E | EW> | EZ | ED | EG,
  WorkerNeeds<R, S, RW> | RS | RO | Exclude<RZ, Journal> | NeedsOf<RD, RG>
>
/**
 * Runs a module, Python script or command as one process for each rank. It succeeds with the results in rank order,
 * and fails with the root cause of the last attempt.
 *
 * @example
 * ```ts no-run
 * import { launch } from "effect-regroup"
 *
 * export const training = launch({ python: "train.py" }, { worldSize: 8, restart: 3, collectiveTimeout: "5 minutes" })
 * ```
 */
export function launch<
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
): Effect.Effect<ReadonlyArray<A>, LaunchError<E> | EZ | ED | EG, RS | RO | Exclude<RZ, Journal> | NeedsOf<RD, RG>>
export function launch(
  worker: AnyWorker,
  options: AnyOptions = {}
): Effect.Effect<ReadonlyArray<unknown>, unknown, unknown> {
  return apart(Effect.flatMap(describeJob(worker, options), ({ run }) => run()))
}
