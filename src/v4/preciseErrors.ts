/** What a job fails with, and the operators that change it. */
import * as Effect from "effect4/Effect"
import {
  type ClusterError,
  type DeviceError,
  isClusterError,
  isDeviceError,
  type JobError,
  UserExceptionWithTraceback
} from "./errors.js"

/** A user's failure. `expected` tells a value from the worker's error channel from a defect or a signalled error. */
export type UserFailure<E> = UserExceptionWithTraceback &
  ({ readonly expected: true; readonly error: E } | { readonly expected?: false | undefined })

/** What `launch` can fail with, for a worker that fails with `E`. */
export type LaunchError<E> = Exclude<JobError, UserExceptionWithTraceback> | UserFailure<Exclude<E, JobError>>

/** What a job on one node can fail with. */
export type LocalError<E> = Exclude<LaunchError<E>, ClusterError | DeviceError>

type Unwrapped<E> = E extends {
  readonly _tag: "UserExceptionWithTraceback"
  readonly expected: true
  readonly error: infer Own
}
  ? Own
  : E

/**
 * Fails with the worker's own error in the place of the `UserExceptionWithTraceback` that carries it, so that its tag
 * can be caught. Defects, signalled errors and Python's exceptions stay as they are.
 */
export const unwrapErrors = <A, E, R>(self: Effect.Effect<A, E, R>): Effect.Effect<A, Unwrapped<E>, R> =>
  // The test makes the choice that `Unwrapped` makes, which TypeScript cannot follow for a type parameter.
  Effect.mapError(
    self,
    (error) => (error instanceof UserExceptionWithTraceback && error.expected ? error.error : error) as Unwrapped<E>
  )

const isLocal = <E>(error: E): error is Exclude<E, ClusterError | DeviceError> =>
  !isClusterError(error) && !isDeviceError(error)

/** Takes the errors of nodes and devices out of the type, for a job that has neither. If one comes, it is a defect. */
export const narrowErrors = <A, E, R>(
  self: Effect.Effect<A, E, R>
): Effect.Effect<A, Exclude<E, ClusterError | DeviceError>, R> =>
  Effect.catch(self, (error) => (isLocal(error) ? Effect.fail(error) : Effect.die(error)))
