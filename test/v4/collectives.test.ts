/** What test/library says of interruptions, arrays and the event loop holds through `effect-regroup/v4` too. */
import { Collective, Inbox, launch, Monitor, start } from "effect-regroup/v4"
import { Cause, Effect, Fiber, Option, Random, Schedule, Schema } from "effect4"
import { Rpc } from "effect4/rpc"
import { TestClock } from "effect4/testing"
import { describe, expect, it } from "vitest"

const onTestClock = (test: Effect.Effect<void, unknown>) => Effect.runPromise(Effect.provide(test, TestClock.layer()))
const timed = Object.assign(
  (name: string, test: () => Effect.Effect<void, unknown>) => it(name, () => onTestClock(test())),
  {
    each:
      <A>(cases: ReadonlyArray<A>) =>
      (name: string, test: (each: A) => Effect.Effect<void, unknown>) =>
        it.for(cases)(name, (each) => onTestClock(test(each)))
  }
)

type Group = Collective["Service"]

/** The ranks' results, or the job's error. */
const run = <A, E>(worker: (group: Group) => Effect.Effect<A, E>, worldSize = 2) =>
  Effect.gen(function* () {
    const job = yield* Effect.forkChild(Effect.catch(launch(Collective.use(worker), { worldSize }), Effect.succeed))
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

describe("an interrupted call", () => {
  timed.each([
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

  timed("fails its own rank if a new call takes its place, even if the worker swallows that", () =>
    Effect.gen(function* () {
      const remade = (g: Group) => Effect.andThen(lateRankOne(g), retried(Effect.suspend(() => g.allReduce(1))))
      expect(yield* run(remade)).toMatchObject(usageError("was interrupted"))
      const swallowed = (g: Group) =>
        g.rank === 0 ? Effect.andThen(Effect.ignore(remade(g)), Effect.sleep("1 hour")) : remade(g)
      expect(yield* run(swallowed)).toMatchObject(usageError("was interrupted"))
    })
  )

  timed.each([1, 100_000])("fails if it is run again with other values, of %d", (length) =>
    Effect.gen(function* () {
      const worker = (g: Group) => {
        const values = new Float32Array(length)
        const step = Effect.andThen(
          Effect.sync(() => values.set([(values[0] ?? 0) + 1])),
          g.allReduce(values)
        )
        return Effect.andThen(lateRankOne(g), retried(step))
      }
      expect(yield* run(worker)).toMatchObject(usageError("another value"))
    })
  )

  timed("fails if it had finished, and only what followed it was interrupted", () =>
    Effect.gen(function* () {
      const worker = (g: Group) =>
        Effect.andThen(retried(Effect.tap(g.allReduce(1), Effect.sleep(g.rank === 0 ? 400 : 0))), g.allReduce(100))
      expect(yield* run(worker)).toMatchObject(usageError("already finished"))
    })
  )

  timed("may be left for a call that cannot be a retry", () =>
    Effect.gen(function* () {
      const worker = (g: Group) =>
        lateRankOne(g).pipe(Effect.andThen(Effect.timeoutOption(g.barrier, 300)), Effect.andThen(g.allReduce(1)))
      expect(yield* run(worker)).toEqual([2, 2])
    })
  )
})

describe("a raced call", () => {
  const ways = {
    "loses at once": () => Effect.succeed("lost"),
    "loses after a yield": () => Effect.as(Effect.yieldNow, "lost"),
    "loses as its answer comes": () => Effect.delay(Effect.succeed("lost"), 450)
  }
  timed.each(Object.entries(ways))("never shifts the next one, if it %s", ([, rival]) =>
    Effect.gen(function* () {
      for (const inItem of [false, true]) {
        const worker = Effect.fnUntraced(function* (g: Group) {
          const raced = g.rank === 0 ? Effect.race(g.allReduce(1), rival()) : Effect.delay(g.allReduce(1), 450)
          yield* Effect.all([raced], { concurrency: inItem ? 2 : 1 })
          return yield* g.allReduce(100)
        })
        expect(yield* run(worker)).toBeOneOf([[200, 200], expect.objectContaining(usageError("was interrupted"))])
      }
    })
  )
})

describe("concurrent calls", () => {
  type Sum = (value: number) => Effect.Effect<number, unknown>
  const forked = (sum: Sum) =>
    Effect.gen(function* () {
      return yield* Fiber.joinAll([yield* Effect.forkChild(sum(1)), yield* Effect.forkChild(sum(100))])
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
    "Effect.forkChild": forked
  }
  const runWith = (way: (typeof ways)[keyof typeof ways], delayOf: (rank: number, value: number) => number) =>
    run((g) => {
      const wait = (x: number) => Effect.delay(Effect.succeed(x), delayOf(g.rank, x))
      const late = (x: number) => Effect.andThen(wait(x), g.allReduce(x))
      return way.length === 1 ? way(late, wait) : way((x) => g.allReduce(x), wait)
    }, 3)

  timed.each(Object.entries(ways))("work in any order that all ranks share: %s", ([, way]) =>
    Effect.gen(function* () {
      const right = Array(3).fill([3, 300])
      expect(yield* runWith(way, () => 0)).toEqual(right)
      expect(yield* runWith(way, (rank, x) => 10 * rank + (x === 1 ? 50 : 1))).toEqual(right)
    })
  )

  timed.each(Object.entries(ways))("name the rank that swaps them: %s", ([, way]) =>
    Effect.gen(function* () {
      const error = yield* runWith(way, (rank, x) => ((rank === 2) === (x === 1) ? 50 : 1 + rank))
      expect(error).toMatchObject({ _tag: "CollectiveMismatchError", ranks: [2] })
    })
  )

  timed("leave alone what only looks like a swap", () =>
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

timed("ranks that give up, retry and race at random get right values, or else a typed error", () =>
  Effect.gen(function* () {
    const worker = Effect.fnUntraced(function* (g: Group, seed: number, wrong: Array<string>) {
      const below = (limit: number) => Random.nextIntBetween(0, limit - 1)
      const pause = Effect.flatMap(below(4), (ticks) => (ticks === 0 ? Effect.void : Effect.sleep(100 * (ticks - 1))))
      const step = Effect.fnUntraced(function* (x: number) {
        const sum = () =>
          Effect.map(g.allReduce(x), (got) => got === g.worldSize * x || wrong.push(`seed ${seed}: ${got} for ${x}`))
        const again = <A, E>(call: Effect.Effect<A, E>) =>
          Effect.retry(call, (_) =>
            _(Schedule.recurs(9)).pipe(Schedule.while(({ input }) => Cause.isTimeoutError(input)))
          )
        const moves = [
          ...Array(8).fill(sum),
          ...Array(4).fill(() => again(Effect.timeout(sum(), 100))),
          () => again(Effect.timeout(Effect.suspend(sum), 100)),
          () => again(Effect.timeout(Effect.tap(sum(), pause), 100)),
          () => Effect.race(sum(), pause),
          () => Effect.flatMap(Effect.forkChild(sum()), Fiber.join)
        ]
        yield* pause
        yield* moves[yield* below(moves.length)]()
      })
      yield* step(1)
      yield* seed % 2 ? Effect.all([step(10), step(100)], { concurrency: 2 }) : step(10)
      yield* step(1000)
    })
    const [wrong, endings] = [[], new Set<string>()]
    for (let seed = 0; seed < Number(process.env.SEEDS ?? 40); seed++) {
      const ended = yield* run((g) => Random.withSeed(worker(g, seed, wrong), 2 * seed + g.rank))
      endings.add(Array.isArray(ended) ? "results" : ended._tag)
    }
    expect(wrong).toEqual([])
    expect([...endings].sort()).toEqual(["CollectiveMismatchError", "CollectiveUsageError", "results"])
  })
)

it("carries typed arrays of many chunks, and one in a Schema goes as bytes too", async () => {
  const Model = Schema.Struct({ weights: Schema.Option(Schema.instanceOf(Float32Array)) })
  const worker = Effect.gen(function* () {
    const group = yield* Collective
    // As text, this would be over the limit of a round.
    const own = new Float32Array(4_500_000).fill(group.rank + 1)
    const { weights } = yield* group.broadcast(Model, { weights: Option.some(own) }, { root: 1 })
    return [yield* group.allReduce(own), weights.value].map((array) => [array.length, array[0], array.at(-1)])
  })
  const right = [
    [4_500_000, 3, 3],
    [4_500_000, 2, 2]
  ]
  expect(await Effect.runPromise(launch(worker, { worldSize: 2 }))).toEqual([right, right])
})

describe("the event loop turns", () => {
  const Ping = Rpc.make("Ping")
  const server = Inbox.use((inbox) => inbox.serve(Ping, { Ping: () => Effect.void }))
  const loop = <E, R>(more: () => boolean, step: Effect.Effect<unknown, E, R>) =>
    Effect.whileLoop({ while: more, body: () => step, step: () => {} })
  type Job = (more: () => boolean) => Effect.Effect<unknown, unknown>

  it.for<[string, Job]>([
    [
      "ranks loop on collectives",
      (more) =>
        launch(
          Collective.use((g) =>
            Effect.repeat(
              Effect.suspend(() => g.allReduce(Number(more()), "min")),
              { while: Boolean }
            )
          ),
          { worldSize: 3 }
        )
    ],
    ["a rank loops on reports", (more) => launch(Monitor.use(({ progress }) => loop(more, progress)))],
    [
      "a job restarts without a pause",
      (more) =>
        launch(
          Effect.suspend(() => (more() ? Effect.fail("again") : Effect.void)),
          { restart: -1 }
        )
    ],
    ["an application loops on launch", (more) => loop(more, launch(Effect.void))],
    [
      "an application loops on job.call",
      (more) => Effect.scoped(Effect.flatMap(start(server), (job) => loop(more, job.call(Ping))))
    ]
  ])("while %s", async ([, job]) => {
    let [turns, steps] = [0, 0]
    const count = () => void (++turns < 3 && setTimeout(count))
    // The loop runs until the event loop has turned three times, or else ends by itself, much later.
    const more = () => {
      if (steps++ === 0) setTimeout(count)
      return turns < 3 && steps < 200_000
    }
    await Effect.runPromise(job(more))
    expect(steps).toBeLessThan(200_000)
  })
})
