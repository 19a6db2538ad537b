import { describe, expect, it } from "@effect/vitest"
import { Clock, Effect, Fiber, Option, TestClock } from "effect"
import { Checkpoints, Collective, launch, Monitor, start } from "effect-regroup"
import { serve, Work } from "../pool/requests.js"

/** Each loop runs until the event loop has turned three times, or else ends by itself, much later. */
const untilTurned = () => {
  let turns = 0
  let steps = 0
  const count = () => void (++turns < 3 && setTimeout(count))
  const more = () => {
    if (steps++ === 0) setTimeout(count)
    return turns < 3 && steps < 200_000
  }
  const loop = <E, R>(step: Effect.Effect<unknown, E, R>) =>
    Effect.whileLoop({ while: more, body: () => step, step: () => {} })
  return { more, loop, turns: () => turns }
}

describe("the event loop turns", () => {
  let saves = 0

  it.live("while ranks loop on collectives", () =>
    Effect.gen(function* () {
      const { more, turns } = untilTurned()
      const worker = Effect.gen(function* () {
        const group = yield* Collective
        while (yield* group.allReduce(Number(more()), "min"));
        return turns()
      })
      expect(yield* launch(worker, { worldSize: 3 })).toEqual([3, 3, 3])
    })
  )

  it.live.each([
    ["reports", Effect.flatMap(Monitor, (monitor) => monitor.progress)],
    ["saves in memory", Effect.flatMap(Checkpoints, ({ save }) => save({ step: ++saves }, () => Effect.void))]
  ] as const)("while a rank loops on %s", ([, step]) =>
    Effect.gen(function* () {
      const { loop, turns } = untilTurned()
      expect(yield* launch(Effect.map(loop<unknown, never>(step), turns))).toEqual([3])
    })
  )

  it.live("while a job restarts without a pause", () =>
    Effect.gen(function* () {
      const { more, turns } = untilTurned()
      const worker = Effect.suspend(() => (more() ? Effect.fail("again") : Effect.sync(turns)))
      expect(yield* launch(worker, { restart: -1 })).toEqual([3])
    })
  )

  it.scopedLive("while an application loops on job.call", () =>
    Effect.gen(function* () {
      const { loop, turns } = untilTurned()
      const job = yield* start(serve())
      yield* loop(job.call(new Work({ millis: 0 })))
      expect(turns()).toBe(3)
    })
  )
})

it.effect("TestClock finds the ranks waiting, however long their work between two sleeps takes", () =>
  Effect.gen(function* () {
    const worker = Effect.gen(function* () {
      const group = yield* Collective
      for (let step = 0; step < 2; step++) {
        for (let round = 0; round < 500; round++) yield* group.allReduce(1)
        yield* Effect.sleep(100)
      }
      return yield* Clock.currentTimeMillis
    })
    const job = yield* Effect.fork(launch(worker, { worldSize: 4 }))
    yield* TestClock.adjust(200)
    expect(yield* Option.getOrThrow(yield* Fiber.poll(job))).toEqual([200, 200, 200, 200])
  })
)
