import { describe, expect, it } from "@effect/vitest"
import { Clock, Effect, Schedule, Schema, TestClock } from "effect"
import { Collective, launch, start } from "effect-regroup"
import { Faults } from "effect-regroup/testing"
import { attemptsOf, within } from "./support.js"

const recovery = "one-for-one"
type Group = Collective["Type"]

const worker = <A, E, R>(body: (group: Group) => Effect.Effect<A, E, R>) => Effect.flatMap(Collective, body)
const isFirstLife = ({ attempt, rank }: Group, of: number) => rank === of && attempt === 0
const failAfter = (millis: number) => Effect.delay(Effect.fail("broken"), millis)

/** Runs `body` again after each abort. Gives its result, and the reasons of the aborts. */
const fromTheTop = <A, E extends { readonly _tag: string }>(body: Effect.Effect<A, E>) =>
  Effect.suspend(() => {
    const aborts: Array<unknown> = []
    const isAbort = (error: E) =>
      error._tag === "CollectiveAbortedError" && "reason" in error && aborts.push(error.reason) > 0
    return Effect.map(Effect.retry(body, { while: isAbort }), (result) => [result, ...aborts])
  })

describe("collectives under one-for-one recovery", () => {
  const lostOne = 'the group "world" lost rank 1'

  it.scoped("abort once for each survivor, waiting or not, and then match the newcomer's first round", () =>
    Effect.gen(function* () {
      const sums = worker((g) =>
        Effect.gen(function* () {
          const first = yield* g.allReduce(1)
          if (isFirstLife(g, 1)) return yield* failAfter(100)
          if (g.rank === 2) yield* Effect.sleep(500)
          return [first, yield* g.allReduce(100)]
        }).pipe(
          Effect.mapError((e) => (e === "broken" ? { _tag: e } : e)),
          fromTheTop
        )
      )
      const job = yield* start(sums, { worldSize: 3, recovery, restart: 1 })
      expect(yield* within(1000, job.await)).toEqual([[[3, 300], lostOne], [[3, 300]], [[3, 300], lostOne]])
    })
  )

  it.effect.each([1, 600_000])("abort all the calls that ran together, of %d elements", (length) =>
    Effect.gen(function* () {
      const sums = worker((g) => {
        const sum = (x: number) => Effect.map(g.allReduce(new Float32Array(length).fill(x)), (all) => all.at(-1))
        const both = Effect.suspend(() => Effect.all([sum(1), sum(100)], { concurrency: 2 }))
        return isFirstLife(g, 1) ? failAfter(100) : Effect.delay(fromTheTop(both), g.rank === 2 ? 200 : 0)
      })
      const results = yield* within(1000, launch(sums, { worldSize: 3, recovery, restart: 1 }))
      expect(results).toEqual([[[3, 300], lostOne], [[3, 300]], [[3, 300], lostOne]])
    })
  )

  it.scoped("restart the survivors that do not catch the abort, once and for free", () =>
    Effect.gen(function* () {
      const sums = worker((g) => Effect.forEach([1, 2, 3], (x) => Effect.delay(g.allReduce(x), 100 + 10 * g.rank)))
      const crash = Faults.layer(Faults.crash({ rank: 1, beforeCollective: 2 }))
      const job = yield* Effect.provide(start(sums, { worldSize: 3, recovery, restart: 1 }), crash)
      expect(yield* within(1000, job.await)).toEqual(Array(3).fill([3, 6, 9]))
      expect(yield* attemptsOf(job)).toHaveLength(4)
    })
  )

  it.effect("leave a subgroup without the lost rank alone, and let the newcomer into its own", () =>
    Effect.gen(function* () {
      const pairs = worker(
        Effect.fnUntraced(function* (g) {
          const pair = yield* g.rank < 2 ? g.subgroup("low", [0, 1]) : g.subgroup("high", [2, 3])
          if (isFirstLife(g, 1)) return yield* failAfter(100)
          return yield* Effect.delay(fromTheTop(pair.allReduce(g.rank)), g.rank === 3 ? 500 : 0)
        })
      )
      const results = yield* within(1000, launch(pairs, { worldSize: 4, recovery, restart: 1 }))
      expect(results).toEqual([[1, 'the group "low" lost rank 1'], [1], [5], [5]])
    })
  )

  it.effect("pair the newcomer with a subgroup that the survivor has opened anew", () =>
    Effect.gen(function* () {
      const pairs = worker((g) => {
        const sum = Effect.acquireUseRelease(
          g.subgroup("pair", [0, 1]),
          (pair) => pair.allReduce(1),
          (pair) => pair.destroy
        )
        return isFirstLife(g, 1) ? failAfter(100) : fromTheTop(sum)
      })
      const results = yield* within(1000, launch(pairs, { worldSize: 2, recovery, restart: Schedule.spaced(100) }))
      expect(results).toEqual([[2, 'the group "pair" lost rank 1'], [2]])
    })
  )

  it.scoped("keep a round's deadline while another rank fails again and again", () =>
    Effect.gen(function* () {
      const stuck = worker(
        Effect.fnUntraced(function* (g) {
          if (g.rank === 2) return yield* g.attempt < 3 ? failAfter(300) : Effect.void
          const pair = yield* g.subgroup("pair", [0, 1])
          if (isFirstLife(g, 1)) yield* Effect.never
          return yield* Effect.zipRight(fromTheTop(pair.barrier), Clock.currentTimeMillis)
        })
      )
      const job = yield* start(stuck, { worldSize: 3, recovery, restart: -1, collectiveTimeout: 1000 })
      expect(yield* within(1000, job.await)).toEqual([1000, 1000, undefined])
      expect((yield* attemptsOf(job))[3]).toBe("3 CollectiveTimeoutError 1")
    })
  )

  it.effect("open the group again when the rank that lost its place is replaced", () =>
    Effect.gen(function* () {
      const sums = worker((g) =>
        isFirstLife(g, 1)
          ? Effect.retry(
              Effect.timeout(
                Effect.suspend(() => g.allReduce(1)),
                100
              ),
              { times: 1 }
            )
          : Effect.delay(fromTheTop(g.allReduce(1)), 200)
      )
      expect(yield* within(1000, launch(sums, { worldSize: 2, recovery, restart: 1 }))).toEqual([[2, lostOne], [2]])
    })
  )

  it.scoped("follow a resize", () =>
    Effect.gen(function* () {
      const seen: Array<string> = []
      const gathers = worker((g) => {
        const gather = Effect.map(
          fromTheTop(g.allGather(Schema.Number, g.rank)),
          (all) => `${g.worldSize}: ${all.join(", ")}`
        )
        return Effect.forever(
          Effect.delay(
            Effect.tap(gather, (line) => g.rank === 0 && seen.push(line)),
            100
          )
        )
      })
      const job = yield* start(gathers, { worldSize: 2, recovery })
      for (const size of [3, 1]) {
        yield* TestClock.adjust(150)
        yield* within(0, job.resize(size))
      }
      yield* TestClock.adjust(150)
      expect(seen).toEqual(["2: 0,1", "3: 0,1,2, the job was resized to 3", "1: 0, the job was resized to 1", "1: 0"])
    })
  )
})
