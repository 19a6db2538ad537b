import { expect, it } from "@effect/vitest"
import { Chunk, Deferred, Effect, Ref, Stream } from "effect"
import { follow } from "../../src/layers/journal/feed.js"
import { makeJournal } from "../../src/layers/journal/recorder.js"
import { Journal } from "../../src/services/Journal.js"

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
