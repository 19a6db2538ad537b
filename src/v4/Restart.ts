/** The core's restart policies, as Effect 4's Schedules. */
import type * as Schedule3 from "effect/Schedule"
import type * as Duration from "effect4/Duration"
import * as Record from "effect4/Record"
import * as Schedule from "effect4/Schedule"
import * as Core from "../index.js"
import { durationFromCore, durationToCore, withCoreDurations } from "./bridge/durations.js"
import { scheduleFromCore, scheduleToCore } from "./bridge/schedules.js"
import type { JobError } from "./errors.js"
import type { LaunchError, UserFailure } from "./preciseErrors.js"
import type { BackoffOptions } from "./shapes.js"

export type { BackoffOptions }

/** Allows this many restarts in all; -1 allows any number. */
export const budget = (restarts: number): Schedule.Schedule<number> => scheduleFromCore(Core.Restart.budget(restarts))

/** Allows this many restarts within any stretch of `duration`. Its output is how many came before in that stretch. */
export const window = (restarts: number, duration: Duration.Input): Schedule.Schedule<number> =>
  scheduleFromCore(Core.Restart.window(restarts, durationToCore(duration)))

/**
 * Restarts at once, unless attempts keep dying young: then it pauses, with jitter. It never gives up; join it to a
 * budget with `Schedule.max`. Its output is the pause.
 */
export const backoff = (options: BackoffOptions = {}): Schedule.Schedule<Duration.Duration> =>
  Schedule.map(
    scheduleFromCore(Core.Restart.backoff(withCoreDurations(options, "base", "max", "healthyAfter"))),
    ({ output }) => durationFromCore(output)
  )

type Policy<R, In> = number | Schedule.Schedule<unknown, NoInfer<In>, never, R>

type Tagged<Tag> = { readonly _tag: Tag }

type OwnTag<E> = Extract<E, Tagged<string>>["_tag"]

type Policies<R, Errors, Tags extends string> = { readonly [Tag in Tags]?: Policy<R, Extract<Errors, Tagged<Tag>>> }

type Cause<E> = LaunchError<[E] extends [never] ? unknown : E>

/**
 * Gives each listed error tag a budget or schedule of its own. All other errors share `otherwise`, which allows no
 * restart unless given. The worker's own tags may be listed too, and come before `UserExceptionWithTraceback`.
 *
 * @example
 * ```ts
 * import { Data, Effect } from "effect"
 * import { Collective, launch, Restart } from "effect-regroup/v4"
 *
 * class Diverged extends Data.TaggedError("Diverged") {}
 *
 * const worker = Collective.use(({ attempt }) => (attempt < 2 ? Effect.fail(new Diverged()) : Effect.succeed(attempt)))
 * const job = launch(worker, { restart: Restart.byTag({ Diverged: 2, WorkerExitedError: 20 }) })
 * console.log(await Effect.runPromise(job)) // prints: [ 2 ]
 * ```
 */
export function byTag<R = never, E = unknown, Own extends OwnTag<E> = OwnTag<E>>(
  policies: Policies<R, Cause<E>, JobError["_tag"]> & Policies<R, Cause<E> | Extract<E, Tagged<string>>, Own>,
  otherwise?: Policy<R, Cause<E>>
): Schedule.Schedule<unknown, JobError | UserFailure<E>, never, R>
/**
 * Never called. For a function with such an overload, TypeScript looks at a call only after the options around it, so
 * that the `error` Schema among them has given the worker's error type by then.
 */
export function byTag<E>(policies: never, otherwise: never, unused: never): () => E
export function byTag(
  policies: Readonly<Record<string, Policy<unknown, never> | undefined>>,
  otherwise: Policy<unknown, never> = 0
): unknown {
  // To go back, this schedule is replayed as a whole, so its parts never have to.
  const convert = (policy: Policy<unknown, never>) =>
    typeof policy === "number" ? policy : scheduleToCore(policy, { rewinds: false })
  const listed = Record.map(policies, (policy) => (policy === undefined ? undefined : convert(policy)))
  return scheduleFromCore(
    Core.Restart.byTag<unknown>(listed, convert(otherwise)) as Schedule3.Schedule<unknown, unknown, unknown>
  )
}
