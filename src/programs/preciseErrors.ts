/** Operators that change what a job fails with. They fit `launch`, and whatever else fails with a `LaunchError`. */
import * as Effect from "effect/Effect"
import { type ClusterError, isClusterError } from "../errors/cluster.js"
import { type DeviceError, isDeviceError } from "../errors/devices.js"
import { carriesOwnError, type LaunchError, type Unwrapped } from "../errors/own.js"

/**
 * Fails with the worker's own error in the place of the `UserExceptionWithTraceback` that carries it, so that its tag
 * can be caught. Defects, signalled errors and Python's exceptions stay as they are.
 *
 * @example
 * ```ts
 * import { Data, Effect } from "effect"
 * import { launch, unwrapErrors } from "effect-regroup"
 *
 * class BadBatch extends Data.TaggedError("BadBatch")<{ readonly index: number }> {}
 *
 * const program = launch(Effect.fail(new BadBatch({ index: 3 }))).pipe(
 *   unwrapErrors,
 *   Effect.catchTag("BadBatch", ({ index }) => Effect.succeed(`batch ${index}`))
 * )
 * console.log(await Effect.runPromise(program)) // prints: batch 3
 * ```
 */
export const unwrapErrors = <A, E, R>(self: Effect.Effect<A, E, R>): Effect.Effect<A, Unwrapped<E>, R> =>
  // The guard makes the choice that `Unwrapped` makes, which TypeScript cannot follow for a type parameter.
  Effect.mapError(self, (error) => (carriesOwnError(error) ? error.error : error) as Unwrapped<E>)

/** What a job on one node, with no devices of its own, can fail with. `E` is the worker's error. */
export type LocalError<E> = Exclude<LaunchError<E>, ClusterError | DeviceError>

const isLocal = <E>(error: E): error is Exclude<E, ClusterError | DeviceError> =>
  !isClusterError(error) && !isDeviceError(error)

/**
 * Takes the errors of nodes and devices out of the type, for a job that has neither. If one comes, it is a defect.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { type LocalError, launch, narrowErrors } from "effect-regroup"
 *
 * const job: Effect.Effect<ReadonlyArray<number>, LocalError<never>> = narrowErrors(launch(Effect.succeed(1)))
 * console.log(await Effect.runPromise(job)) // prints: [ 1 ]
 * ```
 */
export const narrowErrors = <A, E, R>(
  self: Effect.Effect<A, E, R>
): Effect.Effect<A, Exclude<E, ClusterError | DeviceError>, R> =>
  Effect.catchAll(self, (error) => (isLocal(error) ? Effect.fail(error) : Effect.die(error)))
