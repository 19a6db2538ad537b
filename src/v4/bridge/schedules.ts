import * as Effect3 from "effect/Effect"
import * as Random3 from "effect/Random"
import * as Schedule3 from "effect/Schedule"
import * as Decision3 from "effect/ScheduleDecision"
import * as Interval3 from "effect/ScheduleInterval"
import * as Intervals3 from "effect/ScheduleIntervals"
import * as Cause from "effect4/Cause"
import * as Duration from "effect4/Duration"
import * as Effect from "effect4/Effect"
import * as Random from "effect4/Random"
import * as Schedule from "effect4/Schedule"
import { errorToCore } from "./coreErrors.js"
import { fromCore } from "./fromCore.js"
import { errorFromCore } from "./nativeErrors.js"
import { toCore } from "./toCore.js"

export const scheduleFromCore = <Out, R>(
  schedule: Schedule3.Schedule<Out, unknown, R>
): Schedule.Schedule<Out, unknown, never, R> =>
  Schedule.fromStep(
    Effect.map(Random.next, (seed) => {
      const random = Random3.make(seed)
      let state: unknown = schedule.initial
      return Effect.fnUntraced(function* (now: number, input: unknown) {
        const step = Effect3.withRandom(schedule.step(now, errorToCore(input), state), random)
        const [next, output, decision] = yield* fromCore(step)
        state = next
        if (Decision3.isDone(decision)) return yield* Cause.done(output)
        const pause = Duration.millis(Math.max(0, Intervals3.start(decision.intervals) - now))
        return [output, pause] satisfies [Out, Duration.Duration]
      })
    })
  )

/** The inputs so far, and the step function that has seen just those, until it is used. */
interface State<R> {
  readonly inputs: ReadonlyArray<readonly [now: number, input: unknown]>
  step?: ((now: number, input: unknown) => Effect.Effect<Duration.Duration | undefined, never, R>) | undefined
}

/**
 * A step of Effect 4's changes its own state, but the core goes back to an earlier one when another node's verdict has
 * won. The inputs are then replayed.
 */
export const scheduleToCore = <R>(
  schedule: Schedule.Schedule<unknown, unknown, never, R>
): Schedule3.Schedule<unknown, unknown, R> => {
  const replay = Effect.fnUntraced(function* (inputs: State<R>["inputs"]) {
    const next = yield* Schedule.toStep(schedule)
    const step = (now: number, input: unknown) =>
      Effect.match(next(now, errorFromCore(input)), { onSuccess: ([, pause]) => pause, onFailure: () => undefined })
    for (const [now, input] of inputs) yield* step(now, input)
    return step
  })
  const advance = Effect.fnUntraced(function* (now: number, input: unknown, state: State<R>) {
    const step = state.step ?? (yield* replay(state.inputs))
    state.step = undefined
    const pause = yield* step(now, input)
    const decision =
      pause === undefined ? Decision3.done : Decision3.continueWith(Interval3.after(now + Duration.toMillis(pause)))
    return [{ inputs: [...state.inputs, [now, input]], step }, undefined, decision] as const
  })
  return Schedule3.makeWithState<State<R>, unknown, unknown, R>({ inputs: [] }, (now, input, state) =>
    toCore(advance(now, input, state))
  )
}
