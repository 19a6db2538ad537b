import { describe, expect, it } from "@effect/vitest"
import { Effect, Exit, Fiber, TestClock } from "effect"
import { Collective, start } from "effect-regroup"
import { serve, Work } from "./requests.js"
import { within } from "./support.js"

const oneForOne = { worldSize: 2, recovery: "one-for-one", restart: 5 } as const

/** Rank 1 fails half a second after its start. */
const doomed = Effect.flatMap(Collective, ({ rank }) =>
  Effect.raceFirst(serve(), rank === 1 ? Effect.delay(Effect.die("a bug"), 500) : Effect.never)
)

const outcomes = (job, count: number) =>
  Effect.forkAll(
    Array.from({ length: count }, () =>
      Effect.match(job.call(new Work({ millis: 1000 })), {
        onFailure: ({ _tag }) => _tag,
        onSuccess: ({ rank }) => rank
      })
    )
  )

describe("a rank that fails as it drains", () => {
  it.scoped("fails its own call with the cause, while the others serve the rest", () =>
    Effect.gen(function* () {
      const job = yield* start(doomed, oneForOne)
      const calls = yield* outcomes(job, 4)
      yield* TestClock.adjust(100)
      yield* within(2900, job.stop)
      expect(yield* Fiber.join(calls)).toEqual([0, "UserExceptionWithTraceback", 0, 0])
      expect((yield* Effect.flip(job.await))._tag).toBe("JobInterruptedError")
    })
  )

  it.scoped("does the same if a resize removes it", () =>
    Effect.gen(function* () {
      const job = yield* start(doomed, oneForOne)
      const calls = yield* outcomes(job, 2)
      yield* TestClock.adjust(100)
      yield* within(1000, job.resize(1))
      expect(yield* Fiber.join(calls)).toEqual([0, "UserExceptionWithTraceback"])
    })
  )

  it.scoped("does not hold the stop up if it hangs", () =>
    Effect.gen(function* () {
      const job = yield* start(serve({ timeout: 1500 }), oneForOne)
      const hung = yield* Effect.fork(Effect.exit(job.call(new Work({ millis: 0, fault: "hang" }))))
      const calls = yield* outcomes(job, 2)
      yield* TestClock.adjust(100)
      yield* within(1900, job.stop)
      expect([Exit.isFailure(yield* Fiber.join(hung)), yield* Fiber.join(calls)]).toEqual([true, [1, 1]])
    })
  )
})

it.scoped("a stop waits for a rank that is still starting, if a call does", () =>
  Effect.gen(function* () {
    const job = yield* start(Effect.delay(serve(), 2000))
    const calls = yield* outcomes(job, 2)
    yield* TestClock.adjust(100)
    yield* within(3900, job.stop)
    expect(yield* Fiber.join(calls)).toEqual([0, 0])
  })
)

it.scoped("a handler that hangs is in the error's stacks", () =>
  Effect.gen(function* () {
    const job = yield* start(serve({ timeout: 1000 }))
    const error = yield* within(1000, Effect.flip(job.call(new Work({ millis: 0, fault: "hang" }))))
    expect(error).toMatchObject({
      _tag: "SectionTimeoutError",
      stacks: [{ stack: expect.stringContaining("in Work") }]
    })
  })
)
