/** A worker's own errors, which a job carries inside `UserExceptionWithTraceback`. */
import * as Predicate from "effect/Predicate"
import type { JobError } from "./job.js"
import { UserExceptionWithTraceback } from "./worker.js"

/** A user's failure. `expected` tells a value from the worker's error channel from a defect or a signalled error. */
export type UserFailure<E> = UserExceptionWithTraceback &
  ({ readonly expected: true; readonly error: E } | { readonly expected?: false | undefined })

/** What `launch` can fail with, for a worker that fails with `E`. */
export type LaunchError<E> = Exclude<JobError, UserExceptionWithTraceback> | UserFailure<Exclude<E, JobError>>

interface Carrier<E> {
  readonly _tag: "UserExceptionWithTraceback"
  readonly expected: true
  readonly error: E
}

/** A job's error type, with the worker's own errors in the place of what carried them. */
export type Unwrapped<E> = E extends Carrier<infer Own> ? Own : E

/** Whether this failure holds a value of the worker's error channel. */
export const carriesOwnError = (error: unknown): error is UserExceptionWithTraceback =>
  error instanceof UserExceptionWithTraceback && error.expected === true

export const tagOf = (error: unknown): string | undefined =>
  Predicate.hasProperty(error, "_tag") && typeof error._tag === "string" ? error._tag : undefined
