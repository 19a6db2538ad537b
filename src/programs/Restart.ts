import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import * as Schedule from "effect/Schedule"
import * as ScheduleDecision from "effect/ScheduleDecision"
import * as ScheduleInterval from "effect/ScheduleInterval"
import { JobError } from "../errors/job.js"
import { carriesOwnError, type LaunchError, tagOf, type UserFailure } from "../errors/own.js"

/** A Schedule that takes any input. One that is piped from it in the `restart` option gets the job's errors, typed. */
type ForAnyError<Out> = {
  pipe<Next, In = unknown, R = never>(
    next: (self: Schedule.Schedule<Out, In>) => Schedule.Schedule<Next, In, R>
  ): Schedule.Schedule<Next, In, R>
  /** Never called: see the last overload of `byTag`. */
  pipe<In>(this: never): () => In
} & Schedule.Schedule<Out>

const continueAt = (time: number) => ScheduleDecision.continueWith(ScheduleInterval.after(time))

/** Allows this many restarts in all; -1 allows any number. */
export const budget = (restarts: number): ForAnyError<number> =>
  restarts < 0 ? Schedule.forever : Schedule.recurs(restarts)

/** Allows this many restarts within any stretch of `duration`. Its output is how many came before in that stretch. */
export const window = (restarts: number, duration: Duration.DurationInput): ForAnyError<number> =>
  restarts < 0
    ? Schedule.forever
    : Schedule.makeWithState<ReadonlyArray<number>, unknown, number>([], (now, _, times) => {
        const recent = times.filter((time) => now - time < Duration.toMillis(duration))
        const decision = recent.length < restarts ? continueAt(now) : ScheduleDecision.done
        return Effect.succeed([[...recent, now], recent.length, decision])
      })

export interface BackoffOptions {
  /** The first pause, which then doubles. 100 ms by default. */
  readonly base?: Duration.DurationInput
  /** The longest pause. 5 seconds by default. */
  readonly max?: Duration.DurationInput
  /** An attempt that lasts this long ends the backing off. 5 seconds by default. */
  readonly healthyAfter?: Duration.DurationInput
}

/**
 * Restarts at once, unless attempts keep dying young: then it pauses, with jitter, so that jobs which share a broken
 * resource do not come back in step. It never gives up; intersect it with a budget. Its output is the pause.
 *
 * @example
 * ```ts no-run
 * import { Schedule } from "effect"
 * import { launch, Restart } from "effect-regroup"
 *
 * const restart = Restart.window(5, "1 hour").pipe(Schedule.intersect(Restart.backoff({ max: "1 minute" })))
 * export const training = launch({ python: "train.py" }, { restart })
 * ```
 */
export const backoff = (options: BackoffOptions = {}): ForAnyError<Duration.Duration> => {
  const base = Duration.toMillis(options.base ?? 100)
  const max = Duration.toMillis(options.max ?? 5000)
  const healthyAfter = Duration.toMillis(options.healthyAfter ?? 5000)
  return Schedule.makeWithState({ restartedAt: Number.NEGATIVE_INFINITY, ceiling: 0 }, (now, _, previous) =>
    Effect.map(Random.nextRange(0.6, 1), (jitter) => {
      const diedYoung = now - previous.restartedAt < healthyAfter
      const ceiling = diedYoung ? Math.min(max, Math.max(base, 2 * previous.ceiling)) : 0
      const pause = Math.round(ceiling * jitter)
      return [{ restartedAt: now + pause, ceiling }, Duration.millis(pause), continueAt(now + pause)]
    })
  )
}

type Policy<R, In> = number | Schedule.Schedule<unknown, In, R>

type Tagged<Tag> = { readonly _tag: Tag }

type OwnTag<E> = Extract<E, Tagged<string>>["_tag"]

type Policies<R, Errors, Tags extends string> = { readonly [Tag in Tags]?: Policy<R, Extract<Errors, Tagged<Tag>>> }

type Cause<E> = LaunchError<[E] extends [never] ? unknown : E>

const jobTags: ReadonlySet<string> = new Set(JobError.members.map(({ _tag }) => _tag))

/** The tags under which an error may be listed, the most telling first, each with what its policy gets. */
const entriesOf = (error: JobError): ReadonlyArray<readonly [tag: string, input: unknown]> => {
  const own = carriesOwnError(error) ? error.error : undefined
  const tag = tagOf(own)
  return [...(tag === undefined || jobTags.has(tag) ? [] : [[tag, own] as const]), [error._tag, error]]
}

/**
 * Gives each listed error tag a budget or schedule of its own. All other errors share `otherwise`, which allows no
 * restart unless given.
 *
 * The worker's own tags may be listed too, and come before `UserExceptionWithTraceback`. Their types are known where
 * the schedule's input is: in the `restart` option, or in a variable with the type `Schedule<unknown, LaunchError<E>>`.
 *
 * @example
 * ```ts
 * import { Data, Effect } from "effect"
 * import { Collective, launch, Restart } from "effect-regroup"
 *
 * class Diverged extends Data.TaggedError("Diverged") {}
 *
 * const worker = Effect.flatMap(Collective, ({ attempt }) => (attempt < 2 ? new Diverged() : Effect.succeed(attempt)))
 * const job = launch(worker, { restart: Restart.byTag({ Diverged: 2, WorkerExitedError: 20 }) })
 * console.log(await Effect.runPromise(job)) // prints: [ 2 ]
 * ```
 */
export function byTag<R = never, E = unknown, Own extends OwnTag<E> = OwnTag<E>>(
  policies: Policies<R, Cause<E>, JobError["_tag"]> & Policies<R, Cause<E> | Extract<E, Tagged<string>>, Own>,
  otherwise?: Policy<R, Cause<E>>
): Schedule.Schedule<unknown, JobError | UserFailure<E>, R>
/**
 * Never called. For a function with such an overload, TypeScript looks at a call only after the options around it, so
 * that the `error` Schema among them has given the worker's error type by then.
 */
export function byTag<E>(policies: never, otherwise: never, unused: never): () => E
export function byTag<R>(policies: object, otherwise: Policy<R, never> = 0): unknown {
  const listed = new Map<string, Policy<R, never> | undefined>(Object.entries(policies))
  const initial: ReadonlyMap<string | undefined, unknown> = new Map()
  return Schedule.makeWithState(initial, (now, error: JobError, states) => {
    const step = (key: string | undefined, policy: Policy<R, never>, input: unknown) => {
      // A policy is looked up by the tag of the very error that it is given, so it takes that error.
      const schedule = (typeof policy === "number" ? budget(policy) : policy) as Schedule.Schedule<unknown, unknown, R>
      return Effect.map(
        schedule.step(now, input, states.has(key) ? states.get(key) : schedule.initial),
        ([state, output, decision]) => [new Map(states).set(key, state), output, decision] as const
      )
    }
    for (const [tag, input] of entriesOf(error)) {
      const policy = listed.get(tag)
      if (policy !== undefined) return step(tag, policy, input)
    }
    return step(undefined, otherwise, error)
  })
}
