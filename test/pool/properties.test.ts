import { expect, it } from "@effect/vitest"
import { Effect, Exit, Random, Schedule, Schema, TestClock } from "effect"
import { Collective, Inbox, isJobError, Monitor, start } from "effect-regroup"

class Echo extends Schema.TaggedRequest<Echo>()("Echo", {
  payload: { id: Schema.Number },
  success: Schema.Number,
  failure: Schema.Never
}) {}

const upTo = (most: number) => Random.nextIntBetween(0, most + 1)
const pause = (most: number) => Effect.flatMap(upTo(most), (ticks) => Effect.sleep(10 * ticks))

/** A pool whose handlers die and hang at random, while callers give up and the application resizes it. */
const storm = (recovery: "restart" | "one-for-one") =>
  Effect.gen(function* () {
    const live = new Set<number>()
    const problems: Array<string> = []
    const worker = Effect.gen(function* () {
      const [{ rank }, inbox, monitor] = yield* Effect.all([Collective, Inbox, Monitor])
      if (live.has(rank)) problems.push(`rank ${rank} runs twice`)
      yield* Effect.acquireRelease(
        Effect.sync(() => live.add(rank)),
        () =>
          Effect.zipRight(
            pause(2),
            Effect.sync(() => live.delete(rank))
          )
      )
      yield* pause(2)
      if ((yield* upTo(9)) === 0) return yield* Effect.fail("a bad start")
      let inHand = 0
      const echo = Effect.fnUntraced(
        function* ({ id }: Echo) {
          yield* Effect.acquireRelease(
            Effect.sync(() => ++inHand),
            () => Effect.sync(() => inHand--)
          )
          if (inHand > 2) problems.push(`rank ${rank} has ${inHand} requests`)
          const luck = yield* upTo(9)
          yield* luck === 0 ? Effect.die("a bug") : luck === 1 ? Effect.sleep(200) : pause(3)
          return id
        },
        Effect.scoped,
        monitor.section("echo", { timeout: 50 })
      )
      yield* inbox.serve(Echo, { Echo: echo }, { concurrency: 2 })
    })
    const job = yield* start(worker, { worldSize: 2, recovery, restart: Schedule.spaced(10 * (yield* upTo(1))) })

    const call = (id: number) =>
      Effect.gen(function* () {
        yield* pause(20)
        const impatient = (yield* upTo(4)) === 0
        const answer = job.call(new Echo({ id }))
        if (impatient) yield* Effect.ignore(Effect.timeout(answer, 20))
        return yield* Effect.retry(answer, { while: (error) => isJobError(error) || error.reason === "Interrupted" })
      })
    const resize = Effect.zipRight(
      pause(8),
      Effect.flatMap(upTo(3), (more) => job.resize(1 + more))
    )
    const ids = Array.from({ length: 12 }, (_, id) => id)
    const [answers] = yield* Effect.all(
      [Effect.forEach(ids, call, { concurrency: "unbounded" }), Effect.repeatN(resize, 2)],
      { concurrency: 2 }
    )
    yield* job.stop
    expect({ answers, problems, live: [...live] }).toEqual({ answers: ids, problems: [], live: [] })
  }).pipe(Effect.scoped)

const seeds = Number(process.env.REGROUP_TEST_SEEDS ?? 8)

it.effect.each(["restart", "one-for-one"] as const)(
  "with recovery %s, every retried call gets its own answer",
  (recovery) =>
    Effect.gen(function* () {
      for (let seed = 0; seed < seeds; seed++) {
        const fiber = yield* Effect.fork(Effect.withRandom(storm(recovery), Random.make(seed)))
        for (let second = 0; second < 60 && fiber.unsafePoll() === null; second++) yield* TestClock.adjust(1000)
        expect(fiber.unsafePoll(), `seed ${seed}`).toEqual(Exit.void)
      }
    })
)
