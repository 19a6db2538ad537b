import * as Effect3 from "effect/Effect"
import type * as Effect from "effect4/Effect"
import { apart } from "../programs/apart.js"
import { describeJob } from "../programs/launch/job.js"
import { fromCore } from "./bridge/fromCore.js"
import type { JobError } from "./errors.js"
import { argumentsToCore } from "./launch/arguments.js"
import type {
  AnyOptions,
  FiberLaunchOptions,
  LaunchOptions,
  ProcessLaunchOptions,
  WorkerNeeds
} from "./launch/options.js"
import type { LaunchError } from "./preciseErrors.js"
import type { WorkerProgram } from "./shapes.js"

/**
 * Runs an Effect as one fiber for each rank. It succeeds with the results in rank order, and fails with the root cause
 * of the last attempt.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { Collective, launch } from "effect-regroup/v4"
 *
 * const worker = Collective.use((group) => group.allReduce(group.rank))
 * console.log(await Effect.runPromise(launch(worker, { worldSize: 3, restart: 2 }))) // prints: [ 3, 3, 3 ]
 * ```
 */
export function launch<A, E, R, RS = never, RO = never, EZ = never, RZ = never, S = never, EW = never, RW = never>(
  worker: Effect.Effect<A, E, R>,
  options?: LaunchOptions<E | EW, RS, RO, EZ, RZ> &
    FiberLaunchOptions<NoInfer<A>, NoInfer<Exclude<E | EW, JobError>>, S, EW, RW>
): Effect.Effect<ReadonlyArray<A>, LaunchError<E | EW> | EZ, WorkerNeeds<R, S, RW> | RS | RO | RZ>
/** The same for a module, Python script or command, with one process for each rank. */
export function launch<A = unknown, E = unknown, RS = never, RO = never, EZ = never, RZ = never>(
  worker: WorkerProgram,
  options?: LaunchOptions<E, RS, RO, EZ, RZ> & ProcessLaunchOptions<A, E>
): Effect.Effect<ReadonlyArray<A>, LaunchError<E> | EZ, RS | RO | RZ>
export function launch(
  worker: Effect.Effect<unknown, unknown, unknown> | WorkerProgram,
  options: AnyOptions = {}
): Effect.Effect<ReadonlyArray<unknown>, unknown, unknown> {
  const described = Effect3.flatMap(argumentsToCore(worker, options), (args) => describeJob(...args))
  return fromCore(apart(Effect3.flatMap(described, ({ run }) => run())), { hurry: true })
}
