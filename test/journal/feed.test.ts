import { expect, it } from "@effect/vitest"
import { Chunk, Deferred, Effect, Exit, Fiber, Layer, Ref, Stream } from "effect"
import { Feed, follow } from "../../src/layers/journal/feed.js"
import { makeJournal } from "../../src/layers/journal/recorder.js"
import { Journal, type JournalEntry } from "../../src/services/Journal.js"

const tagsOf = (entries: Iterable<JournalEntry>) => [...entries].map(({ _tag }) => _tag)

it.effect("gives a reader that was stuck every event of the job's life, and the newest reports", () =>
  Effect.gen(function* () {
    const [steps, attempts] = [100_000, 10]
    const read = yield* Ref.make(Chunk.empty())
    yield* Effect.gen(function* () {
      const { record } = yield* Journal
      const unstuck = yield* Deferred.make()
      yield* follow((entries) =>
        Effect.flatMap(Effect.zipRight(unstuck, Stream.runCollect(entries)), (all) => Ref.set(read, all))
      )
      for (let step = 0; step < steps; step++) {
        if (step % (steps / attempts) === 0) yield* record({ _tag: "AttemptReady", attempt: step })
        yield* record({ _tag: "Reported", attempt: 0, rank: 0, step, metrics: {} })
      }
      yield* record({ _tag: "JobEnded", status: "succeeded" })
      yield* Deferred.succeed(unstuck, undefined)
    }).pipe(Effect.scoped, Effect.provide(yield* makeJournal()))

    const entries = Chunk.toArray(yield* read)
    const reported = entries.filter(({ _tag }) => _tag === "Reported").map(({ step }) => step)
    expect(entries.filter(({ _tag }) => _tag === "AttemptReady")).toHaveLength(attempts)
    expect(entries.at(-1)._tag).toBe("JobEnded")
    expect(reported.length).toBeGreaterThanOrEqual(32_768)
    expect(reported.length).toBeLessThanOrEqual(65_536)
    expect(reported).toEqual(reported.map((_, index) => steps - reported.length + index))
  })
)

const refused = { _tag: "JobEnded", status: "failed", refusal: "no such folder" } as const

it.effect("lets a subscriber finish when one of several layers fails, and the others are interrupted", () =>
  Effect.gen(function* () {
    const read: Array<string> = []
    const layers = Layer.mergeAll(Layer.effectDiscard(Effect.never), Layer.effectDiscard(Effect.fail("refused")))
    yield* Effect.gen(function* () {
      const { record } = yield* Journal
      yield* follow((entries) => Effect.map(Stream.runCollect(entries), (all) => read.push(...tagsOf(all))))
      yield* Effect.tapErrorCause(Layer.build(layers), () => record(refused))
    }).pipe(Effect.scoped, Effect.provide(yield* makeJournal()), Effect.exit)
    expect(read).toEqual(["JobEnded"])
  })
)

it.effect("does not wait for a stuck subscriber when the job is interrupted", () =>
  Effect.gen(function* () {
    const following = yield* Deferred.make()
    const job = yield* follow(() => Effect.zipRight(Deferred.succeed(following, undefined), Effect.never)).pipe(
      Effect.zipRight(Effect.never),
      Effect.scoped,
      Effect.provide(yield* makeJournal()),
      Effect.fork
    )
    yield* following
    expect(Exit.isInterrupted(yield* Fiber.interrupt(job))).toBe(true)
  })
)

it.effect("gives a late subscriber the entries that came before it, once each", () =>
  Effect.gen(function* () {
    const entries = yield* Effect.gen(function* () {
      const { record } = yield* Journal
      yield* record({ _tag: "JobStarted", runId: "a" })
      const subscription = yield* (yield* Feed).subscribe
      yield* record(refused)
      return subscription
    }).pipe(Effect.scoped, Effect.provide(yield* makeJournal()))
    expect(tagsOf(yield* Stream.runCollect(entries))).toEqual(["JobStarted", "JobEnded"])
  })
)
