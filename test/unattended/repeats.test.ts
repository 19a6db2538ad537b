import { expect, it } from "@effect/vitest"
import { Effect, Option } from "effect"
import { runJob, type Services } from "./support.js"

/** Rank 1 fails at the step, and with the words, that its attempt has. */
const failing =
  (stepOf: (attempt: number) => number, wordsOf = (attempt: number) => `bad batch ${attempt} in /data/${attempt}`) =>
  ({ group, monitor }: Services) =>
    Effect.gen(function* () {
      for (let step = 1; ; step++) {
        yield* Effect.zipRight(monitor.report({}, { step }), group.barrier)
        if (group.rank === 1 && step === stepOf(group.attempt)) return yield* Effect.fail(wordsOf(group.attempt))
      }
    })

it.effect("a repeating failure is pointed out from its second time, and spends every restart", () =>
  Effect.gen(function* () {
    const { notes } = yield* runJob(
      failing(() => 7),
      { restart: 2 }
    )
    expect(notes).toEqual([
      "",
      expect.stringMatching(/^2 attempts in a row .* past step 7.*--give-up-after/),
      expect.stringMatching(/^3 attempts in a row/)
    ])
  })
)

it.effect("giveUpAfter ends it", () =>
  Effect.gen(function* () {
    const { notes, result } = yield* runJob(
      failing(() => 7),
      { restart: -1, giveUpAfter: 3 }
    )
    expect(result).toMatchObject({ left: { _tag: "UserExceptionWithTraceback", ranks: [1] } })
    expect(notes).toEqual(["", "", expect.stringMatching(/3 attempts in a row .* gives up/)])
  })
)

it.effect("failures that differ, or have progress between them, are no repetition", () =>
  Effect.gen(function* () {
    const differing = failing(
      () => 7,
      (attempt) => (attempt % 2 ? "bad batch" : "no such file")
    )
    for (const worker of [failing((attempt) => 7 + attempt), differing])
      expect((yield* runJob(worker, { restart: 4, giveUpAfter: 2 })).notes).toEqual(Array(5).fill(""))
  })
)

it.effect("hangs are alike only in one place", () =>
  Effect.gen(function* () {
    const attemptsOf = (...places: Array<string>) =>
      runJob(
        ({ group }) =>
          group.rank === 0 ? group.barrier : Effect.withSpan(Effect.never, places[group.attempt % places.length] ?? ""),
        { restart: 3, giveUpAfter: 2, collectiveTimeout: "10 seconds" }
      )
    expect([(yield* attemptsOf("load")).notes.length, (yield* attemptsOf("load", "save")).notes.length]).toEqual([2, 4])
  })
)

it.effect("where no step is known, a long attempt counts as progress", () =>
  Effect.gen(function* () {
    const attemptsOf = (seconds: number) =>
      runJob(() => Effect.delay(Effect.fail("bad batch"), 1000 * seconds), { restart: 4, giveUpAfter: 2 })
    expect([(yield* attemptsOf(290)).notes.length, (yield* attemptsOf(310)).notes.length]).toEqual([2, 5])
  })
)

it.effect("a further checkpoint is progress, though the reported steps begin anew with each epoch", () =>
  Effect.gen(function* () {
    const worker = ({ checkpoints, group, monitor }: Services) =>
      Effect.gen(function* () {
        yield* monitor.report({}, { step: 99 })
        yield* checkpoints.save({ step: group.attempt }, (folder) => folder.write(`${group.rank}`, "weights"))
        return yield* Effect.fail("bad batch")
      })
    expect((yield* runJob(worker, { restart: 2, giveUpAfter: 2 })).notes).toEqual(["", "", ""])
  })
)

it.effect("the wait for a hung rank is no progress", () =>
  Effect.gen(function* () {
    const worker = ({ group }: Services) => (group.rank === 1 ? Effect.never : group.barrier)
    const { notes } = yield* runJob(worker, { restart: 4, giveUpAfter: 2, collectiveTimeout: "10 minutes" })
    expect(notes).toEqual(["", expect.stringMatching(/2 attempts in a row .* gives up/)])
  })
)

it.effect("a bug at one step is rolled back from once, and not in circles", () =>
  Effect.gen(function* () {
    const worker = ({ checkpoints, group }: Services) =>
      Effect.gen(function* () {
        for (let step = (Option.getOrUndefined(yield* checkpoints.latest)?.step ?? 0) + 1; step < 25; step++)
          if (step % 10 === 0) yield* checkpoints.save({ step }, (folder) => folder.write(`${group.rank}`, "weights"))
        return yield* Effect.fail("bad batch")
      })
    const { events, result } = yield* runJob(worker, { restart: 20, checkpoints: { rollbackAfter: 2 } })
    expect(events("CheckpointSetAside")).toHaveLength(1)
    expect(result).toMatchObject({ left: { reason: expect.stringMatching(/a rollback from .*step-20 did not help/) } })
  })
)
