import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import * as Schedule from "effect/Schedule"
import * as ScheduleDecision from "effect/ScheduleDecision"
import * as ScheduleInterval from "effect/ScheduleInterval"
import type { JobError } from "../errors/job.js"

const continueAt = (time: number) => ScheduleDecision.continueWith(ScheduleInterval.after(time))

/** Allows this many restarts in all; -1 allows any number. */
export const budget = (restarts: number): Schedule.Schedule<number> =>
  restarts < 0 ? Schedule.forever : Schedule.recurs(restarts)

/** Allows this many restarts within any stretch of `duration`. Its output is how many came before in that stretch. */
export const window = (restarts: number, duration: Duration.DurationInput): Schedule.Schedule<number> =>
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
 */
export const backoff = (options: BackoffOptions = {}): Schedule.Schedule<Duration.Duration> => {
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

type Policy<R, In = JobError> = number | Schedule.Schedule<unknown, In, R>

/**
 * Gives each listed error tag a budget or schedule of its own. All other errors share `otherwise`, which allows no
 * restart unless given.
 */
export const byTag = <R = never>(
  policies: { readonly [Tag in JobError["_tag"]]?: Policy<R, Extract<JobError, { readonly _tag: Tag }>> },
  otherwise: Policy<R> = 0
): Schedule.Schedule<unknown, JobError, R> =>
  Schedule.makeWithState<ReadonlyMap<string, unknown>, JobError, unknown, R>(new Map(), (now, error, states) => {
    // The policy is looked up by this very error's tag, so it takes this error.
    const own = policies[error._tag] as Policy<R> | undefined
    const key = own === undefined ? "otherwise" : error._tag
    const policy = own ?? otherwise
    const schedule: Schedule.Schedule<unknown, JobError, R> = typeof policy === "number" ? budget(policy) : policy
    return Effect.map(
      schedule.step(now, error, states.has(key) ? states.get(key) : schedule.initial),
      ([state, output, decision]) => [new Map(states).set(key, state), output, decision]
    )
  })
