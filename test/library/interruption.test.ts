import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber, Schema, TestClock } from "effect"
import { Collective, launch } from "effect-regroup"
import { AroundRank } from "../../src/layers/worker-group/fibers.js"
import type { Link } from "../../src/services/WorkerLink.js"

type Group = Collective["Type"]

/** The ranks' results, or the job's error. */
const run = <A, E>(worker: (group: Group) => Effect.Effect<A, E>, worldSize = 2) =>
  Effect.gen(function* () {
    const job = yield* Effect.fork(Effect.merge(launch(Effect.flatMap(Collective, worker), { worldSize })))
    yield* TestClock.adjust("1 minute")
    return yield* Fiber.join(job)
  })

const lateRankOne = (group: Group) => Effect.sleep(group.rank === 1 ? 450 : 0)
const retried = <A, E>(call: Effect.Effect<A, E>) => Effect.retry(Effect.timeout(call, 300), { times: 1 })
const usageError = (reason: string) => ({
  _tag: "CollectiveUsageError",
  ranks: [0],
  reason: expect.stringContaining(reason)
})

const slowChunks: AroundRank["Type"] = (session, run) => {
  const send: Link["send"] = (message) =>
    Effect.delay(session.link.send(message), message._tag === "JoinChunk" && session.rank === 1 ? 100 : 0)
  return run({ ...session, link: { ...session.link, send } })
}

describe("an interrupted call", () => {
  it.effect.each([
    ["allReduce", (g: Group) => g.allReduce(1), 2],
    ["a large allReduce", (g: Group) => Effect.map(g.allReduce(new Int32Array(1e6).fill(1)), (x) => x.at(-1)), 2],
    ["broadcast", (g: Group) => g.broadcast(Schema.Number, 7 + g.rank), 7],
    ["allGather", (g: Group) => g.allGather(Schema.Number, g.rank), [0, 1]],
    ["barrier", (g: Group) => g.barrier, undefined]
  ] as const)("waits for its own round when it is run again: %s", ([, call, right]) =>
    Effect.gen(function* () {
      const results = yield* run((g) =>
        Effect.all([lateRankOne(g), retried<unknown, unknown>(call(g)), g.allReduce(100)])
      )
      expect(results).toEqual(Array(2).fill([undefined, right, 200]))
    })
  )

  it.effect("goes on from the chunk at which it stopped", () =>
    Effect.gen(function* () {
      let timeouts = 0
      const worker = (g: Group) => {
        const sum = g.allReduce(new Int32Array(3e6).map((_, index) => index))
        const impatient = Effect.retry(Effect.timeout(sum, 230), { while: () => ++timeouts < 10 })
        return Effect.map(g.rank === 0 ? impatient : sum, (sums) => sums.every((value, index) => value === 2 * index))
      }
      expect(yield* Effect.provideService(run(worker), AroundRank, slowChunks)).toEqual([true, true])
      expect(timeouts).toBe(2)
    })
  )

  it.effect.each([
    ["in place", 3e6, true],
    ["too large to copy", 5e6, false]
  ] as const)("goes on only if none of its array was sent, when that is %s", ([, length, inPlace]) =>
    Effect.gen(function* () {
      const worker = (g: Group) => {
        const values = new Int32Array(length)
        const refilled = Effect.zipRight(
          Effect.sync(() => values.fill(1)),
          g.allReduce(values, "sum", { inPlace })
        )
        return Effect.map(g.rank === 0 ? retried(refilled) : refilled, (sums) => sums.every((sum) => sum === 2))
      }
      expect(yield* run((g) => Effect.zipRight(lateRankOne(g), worker(g)))).toEqual([true, true])
      expect(yield* Effect.provideService(run(worker), AroundRank, slowChunks)).toMatchObject(
        usageError("already sent")
      )
    })
  )

  it.effect("fails its own rank if a new call takes its place, even if the worker swallows that", () =>
    Effect.gen(function* () {
      const remade = (g: Group) => Effect.zipRight(lateRankOne(g), retried(Effect.suspend(() => g.allReduce(1))))
      expect(yield* run(remade)).toMatchObject(usageError("was interrupted"))
      const swallowed = (g: Group) =>
        g.rank === 0 ? Effect.zipRight(Effect.ignore(remade(g)), Effect.sleep("1 hour")) : remade(g)
      expect(yield* run(swallowed)).toMatchObject(usageError("was interrupted"))
    })
  )

  it.effect.each([1, 100_000])("fails if it is run again with other values, of %d", (length) =>
    Effect.gen(function* () {
      const worker = (g: Group) => {
        const values = new Float32Array(length)
        const step = Effect.zipRight(
          Effect.sync(() => values.set([(values[0] ?? 0) + 1])),
          g.allReduce(values)
        )
        return Effect.zipRight(lateRankOne(g), retried(step))
      }
      expect(yield* run(worker)).toMatchObject(usageError("another value"))
    })
  )

  it.effect("fails if it had finished, and only what followed it was interrupted", () =>
    Effect.gen(function* () {
      const worker = (g: Group) =>
        Effect.zipRight(retried(Effect.zipLeft(g.allReduce(1), Effect.sleep(g.rank === 0 ? 400 : 0))), g.allReduce(100))
      expect(yield* run(worker)).toMatchObject(usageError("already finished"))
    })
  )

  it.effect("fails too if another call followed it, unless its creator has moved on", () =>
    Effect.gen(function* () {
      const block = (g: Group) =>
        Effect.zipRight(
          retried(Effect.all([g.allReduce(1), g.allReduce(10), Effect.sleep(g.rank === 0 ? 400 : 0)])),
          g.allReduce(100)
        )
      expect(yield* run(block)).toMatchObject(usageError("already finished"))
      const reused = Effect.fnUntraced(function* (g: Group) {
        const sum = g.allReduce(1)
        yield* Effect.timeoutOption(Effect.zipRight(sum, Effect.never), 300)
        yield* g.barrier
        return yield* sum
      })
      expect(yield* run(reused)).toEqual([2, 2])
    })
  )

  it.effect("may be left for a call that cannot be a retry", () =>
    Effect.gen(function* () {
      const worker = (g: Group) =>
        lateRankOne(g).pipe(Effect.zipRight(Effect.timeoutOption(g.barrier, 300)), Effect.zipRight(g.allReduce(1)))
      expect(yield* run(worker)).toEqual([2, 2])
    })
  )
})

describe("concurrent calls", () => {
  type Sum = (value: number) => Effect.Effect<number, unknown>
  const forked = (sum: Sum) =>
    Effect.gen(function* () {
      return yield* Fiber.joinAll([yield* Effect.fork(sum(1)), yield* Effect.fork(sum(100))])
    })
  const ways = {
    "Effect.all": (sum: Sum) => Effect.all([sum(1), sum(100)], { concurrency: 2 }),
    "Effect.forEach": (sum: Sum) => Effect.forEach([1, 100], sum, { concurrency: 2 }),
    "calls made inside the items": (sum: Sum, wait: Sum) =>
      Effect.forEach([1, 100], (x) => Effect.flatMap(wait(x), sum), { concurrency: 2 }),
    "items that wait for a place": (sum: Sum, wait: Sum) =>
      Effect.forEach([0, 0, 1, 100], (x) => (x ? Effect.flatMap(wait(x), sum) : Effect.succeed(0)), {
        concurrency: 2
      }).pipe(Effect.map((sums) => sums.slice(2))),
    "Effect.fork": forked
  }
  const runWith = (way: (typeof ways)[keyof typeof ways], delayOf: (rank: number, value: number) => number) =>
    run((g) => {
      const wait = (x: number) => Effect.delay(Effect.succeed(x), delayOf(g.rank, x))
      const late = (x: number) => Effect.zipRight(wait(x), g.allReduce(x))
      return way.length === 1 ? way(late, wait) : way((x) => g.allReduce(x), wait)
    }, 3)

  it.effect.each(Object.entries(ways))("work in any order that all ranks share: %s", ([, way]) =>
    Effect.gen(function* () {
      const right = Array(3).fill([3, 300])
      expect(yield* runWith(way, () => 0)).toEqual(right)
      expect(yield* runWith(way, (rank, x) => 10 * rank + (x === 1 ? 50 : 1))).toEqual(right)
    })
  )

  it.effect.each(Object.entries(ways))("name the rank that swaps them: %s", ([, way]) =>
    Effect.gen(function* () {
      const error = yield* runWith(way, (rank, x) => ((rank === 2) === (x === 1) ? 50 : 1 + rank))
      expect(error).toMatchObject({ _tag: "CollectiveMismatchError", ranks: [2] })
    })
  )

  it.effect("leave alone what only looks like a swap", () =>
    Effect.gen(function* () {
      const ring = Effect.fnUntraced(function* (g: Group) {
        const pairWith = (first: number) => g.subgroup(`pair ${first}`, [first, (first + 1) % 3])
        const pairs = yield* Effect.forEach([(g.rank + 2) % 3, g.rank], pairWith)
        const sums = yield* Effect.forEach(pairs, (pair) => pair.allReduce(g.rank), { concurrency: 2 })
        const logging = g.rank === 0 ? [Effect.sleep(5)] : []
        const all = yield* Effect.all([...logging, g.allReduce(1)], { concurrency: "unbounded" })
        const { barrier } = g
        yield* Effect.all([barrier, barrier, barrier], { concurrency: 2 })
        return [...sums, all.at(-1)]
      })
      expect(yield* run(ring, 3)).toEqual([
        [2, 1, 3],
        [1, 3, 3],
        [3, 2, 3]
      ])
    })
  )
})

describe("a call that only one rank repeats", () => {
  const mismatch = { _tag: "CollectiveMismatchError", ranks: [0] }

  const block = (g: Group, slowOn: ReadonlyArray<number>) => {
    let tries = 0
    return Effect.gen(function* () {
      const sum = yield* g.allReduce(1)
      if (slowOn.includes(g.rank) && tries++ === 0) yield* Effect.sleep(1000)
      return sum
    })
  }

  it.effect("is refused if its block timed out after it had finished", () =>
    Effect.gen(function* () {
      const worker = (slowOn) => (g: Group) => Effect.all([retried(block(g, slowOn)), g.allReduce(100)])
      expect(yield* run(worker([0]))).toMatchObject(mismatch)
      expect(yield* run(worker([0, 1]))).toEqual(Array(2).fill([2, 200]))
    })
  )

  it.effect("is refused if it is raced against itself, before a peer has a wrong sum", () =>
    Effect.gen(function* () {
      const sums: Array<number> = []
      const worker = (g: Group) =>
        Effect.gen(function* () {
          yield* lateRankOne(g)
          const call = g.allReduce(1)
          sums.push(yield* Effect.race(call, Effect.delay(call, 100)))
          if (g.rank === 0) yield* Effect.sleep(100)
          sums.push(yield* g.allReduce(100))
        })
      expect(yield* run(worker)).toMatchObject(mismatch)
      expect(sums).toEqual([2, 2])
    })
  )
})
