import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type * as Schedule from "effect/Schedule"
import * as ScheduleDecision from "effect/ScheduleDecision"
import * as ScheduleIntervals from "effect/ScheduleIntervals"
import type { JobError } from "../errors/job.js"
import { traitsOf } from "../errors/traits.js"
import { isCharged, type Judge } from "../services/Rendezvous.js"

/**
 * Turns outcomes into verdicts. Any node may have to decide, so the schedule's state comes from the job's history.
 * Each failure is stepped through once, since a schedule may have effects.
 */
export const makeDecide = <R>(
  schedule: Schedule.Schedule<unknown, JobError, R>
): Effect.Effect<Judge["decide"], never, R> =>
  Effect.map(Effect.context<R>(), (context) => {
    let state: unknown = schedule.initial
    // This node's last decision. Another node's may have entered the history instead.
    let proposed: { readonly at: number; readonly tag: string; readonly state: unknown } | undefined

    return Effect.fnUntraced(function* (outcome, newFailures, now) {
      for (const { at, error } of newFailures) {
        if (proposed?.at === at && proposed.tag === error._tag) state = proposed.state
        else [state] = yield* schedule.step(at, error, state)
        proposed = undefined
      }
      if (outcome._tag === "Failed" && traitsOf(outcome.error).retry === "never") return { outcome, restartAfter: null }
      if (!isCharged(outcome)) {
        const free = outcome._tag === "Resized" || (outcome._tag === "Failed" && outcome.retry === "free")
        return { outcome, restartAfter: free ? Duration.zero : null }
      }
      const [next, , decision] = yield* schedule.step(now, outcome.error, state)
      proposed = { at: now, tag: outcome.error._tag, state: next }
      if (ScheduleDecision.isDone(decision)) return { outcome, restartAfter: null }
      return { outcome, restartAfter: Duration.millis(Math.max(0, ScheduleIntervals.start(decision.intervals) - now)) }
    }, Effect.provide(context))
  })
