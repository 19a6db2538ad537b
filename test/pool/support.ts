import { Effect, Fiber, TestClock } from "effect"

/** Runs an effect while the test's clock moves on. */
export const within = <A, E, R>(millis: number, effect: Effect.Effect<A, E, R>) =>
  Effect.gen(function* () {
    const fiber = yield* Effect.fork(effect)
    yield* TestClock.adjust(millis)
    const exit = yield* Fiber.poll(fiber)
    return yield* exit._tag === "Some" ? exit.value : Effect.dieMessage(`it had not ended after ${millis} ms`)
  })

/** Each attempt's size and ending. */
export const attemptsOf = (job) =>
  Effect.map(job.status, ({ attempts }) =>
    attempts.map(
      ({ failure, outcome, worldSize }) => `${worldSize} ${failure ? `${failure._tag} ${failure.ranks}` : outcome}`
    )
  )
