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

interface Input {
  readonly now: number
  readonly error: unknown
  readonly before: Input | undefined
}

/** The inputs so far, and the step function that has seen just those, until it is used. */
interface State<R> {
  readonly last: Input | undefined
  step?: ((now: number, error: unknown) => Effect.Effect<Duration.Duration | undefined, never, R>) | undefined
}

/**
 * A step of Effect 4's changes its own state, but the core goes back to an earlier one when another node's verdict has
 * won. With `rewinds`, the inputs are kept, and replayed then.
 */
export const scheduleToCore = <R>(
  schedule: Schedule.Schedule<unknown, never, never, R>,
  { rewinds }: { readonly rewinds: boolean }
): Schedule3.Schedule<unknown, unknown, R> => {
  const replay = Effect.fnUntraced(function* (last: Input | undefined) {
    const next = yield* Schedule.toStep(schedule)
    // The core gives a schedule only the errors that it was written for.
    const step = (now: number, error: unknown) =>
      Effect.match(next(now, errorFromCore(error) as never), {
        onSuccess: ([, pause]) => pause,
        onFailure: () => undefined
      })
    const inputs: Array<Input> = []
    for (let input = last; input !== undefined; input = input.before) inputs.push(input)
    for (const { error, now } of inputs.reverse()) yield* step(now, error)
    return step
  })
  const advance = Effect.fnUntraced(function* (now: number, error: unknown, state: State<R>) {
    const step = state.step ?? (yield* replay(state.last))
    if (rewinds) state.step = undefined
    const pause = yield* step(now, error)
    const decision =
      pause === undefined ? Decision3.done : Decision3.continueWith(Interval3.after(now + Duration.toMillis(pause)))
    return [{ last: rewinds ? { now, error, before: state.last } : undefined, step }, undefined, decision] as const
  })
  return Schedule3.makeWithState<State<R>, unknown, unknown, R>({ last: undefined }, (now, error, state) =>
    toCore(advance(now, error, state))
  )
}
