import { readdirSync } from "node:fs"
import { describe, expect, it } from "@effect/vitest"
import { Deferred, Effect, FastCheck, Fiber, Logger, LogLevel, Option, Stream, TestClock } from "effect"
import {
  Checkpoints,
  Collective,
  type JournalEntry,
  type LaunchOptions,
  launch,
  Monitor,
  Shutdown
} from "effect-regroup"
import { workspace } from "../support/job.js"

const services = Effect.all({ checkpoints: Checkpoints, group: Collective })
type Services = Effect.Effect.Success<typeof services>

/** Runs a job to its end under TestClock. */
const job = <A, E, R>(body: (services: Services) => Effect.Effect<A, E, R>, options: LaunchOptions = {}) => {
  const events: Array<JournalEntry> = []
  const observe = Stream.runForEach((event: JournalEntry) => Effect.sync(() => events.push(event)))
  const live = launch(Effect.flatMap(services, body), { worldSize: 3, observe, ...options }).pipe(
    Logger.withMinimumLogLevel(LogLevel.Error)
  )
  const run = Effect.fork(live).pipe(Effect.zipLeft(TestClock.adjust("1 hour")), Effect.flatMap(Fiber.join))
  const all = <Tag extends JournalEntry["_tag"]>(tag: Tag) =>
    events.filter((event): event is Extract<JournalEntry, { _tag: Tag }> => event._tag === tag)
  return { live, run, failure: Effect.flip(run), events: all }
}

const resumedStep = ({ checkpoints }: Services) =>
  Effect.map(checkpoints.latest, (latest) => Option.getOrUndefined(latest)?.step ?? 0)

const saveShard = ({ checkpoints, group }: Services, step: number, ranks?: Array<number>) =>
  checkpoints.save({ step, ranks }, (folder) => folder.write(`shards/${group.rank}`, `${step}`))

describe("a save", () => {
  it.effect("commits when its last writer ends, with the lowest rank's metrics", () =>
    Effect.gen(function* () {
      const { run, events } = job(({ checkpoints, group: { rank } }) =>
        Effect.gen(function* () {
          yield* checkpoints.save({ step: 7, metrics: { loss: rank, [`own${rank}`]: Number.NaN } }, (folder) =>
            Effect.andThen(Effect.sleep(`${rank} seconds`), folder.write(`${rank}`, `from ${rank}`))
          )
          const latest = yield* yield* checkpoints.latest
          return [latest.step, yield* latest.readString("2")]
        })
      )
      expect(yield* run).toEqual(Array(3).fill([7, "from 2"]))
      expect(events("CheckpointCommitted")).toMatchObject([
        { step: 7, bytes: 18, millis: 2000, metrics: { loss: 0, own2: Number.NaN } }
      ])
    })
  )

  it.live("holds nothing of a failed attempt's save of the same step", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const { live } = job(
        ({ checkpoints, group }) =>
          checkpoints.save({ step: 1 }, (folder) =>
            folder
              .write(`attempt-${group.attempt}-${group.rank}`, "")
              .pipe(
                Effect.andThen(group.barrier),
                Effect.andThen(group.attempt === 0 && group.rank === 1 ? Effect.fail("boom") : Effect.void)
              )
          ),
        { worldSize: 2, restart: 1, checkpoints: { directory } }
      )
      yield* live
      expect(readdirSync(directory).sort()).toEqual(["000001-step-1", "index.jsonl"])
      expect(readdirSync(`${directory}/000001-step-1`).sort()).toEqual([
        ".regroup-manifest.json",
        "attempt-1-0",
        "attempt-1-1"
      ])
    })
  )

  it.effect("names a rank that never arrives, first in a warning", () =>
    Effect.gen(function* () {
      const { failure, events } = job((it) => (it.group.rank === 1 ? Effect.never : saveShard(it, 5)), {
        collectiveTimeout: "90 seconds"
      })
      expect(yield* failure).toMatchObject({ _tag: "CollectiveTimeoutError", ranks: [1], missingRanks: [1] })
      expect(events("Notice").map(({ message }) => message)).toEqual([
        "rank 1 has not reached the checkpoint of step 5, which ranks 0, 2 entered 60 s ago"
      ])
    })
  )

  it.effect("waits for a rank in a declared section, and the waiters have not stalled", () =>
    Effect.gen(function* () {
      const slowly = Effect.flatMap(Monitor, (monitor) => monitor.section("eval")(Effect.sleep("10 minutes")))
      const { run, events } = job((it) => Effect.andThen(it.group.rank ? Effect.void : slowly, saveShard(it, 5)), {
        collectiveTimeout: "1 minute",
        progressTimeout: "1 minute"
      })
      yield* run
      expect(events("CheckpointCommitted")).toHaveLength(1)
    })
  )

  it.effect("names a rank that has left, or that saves another step", () =>
    Effect.gen(function* () {
      const left = yield* job((it) => (it.group.rank === 2 ? Effect.void : saveShard(it, 5))).failure
      expect(left).toMatchObject({ _tag: "WorkerExitedError", ranks: [2] })
      const odd = yield* job((it) => saveShard(it, it.group.rank === 0 ? 6 : 5)).failure
      expect(odd).toMatchObject({ _tag: "CollectiveMismatchError", ranks: [0] })
    })
  )

  it.effect("fails on every writer if one fails and carries on, and the next save works", () =>
    Effect.gen(function* () {
      const { run, events } = job((it) =>
        Effect.gen(function* () {
          const write = () => (it.group.rank === 1 ? Effect.fail(new Error("no space")) : Effect.void)
          const error = yield* Effect.flip(it.checkpoints.save({ step: 1 }, write))
          yield* saveShard(it, 2)
          return error.message
        })
      )
      const told = "the checkpoint of step 1 was not saved: rank 1 failed with Error: no space"
      expect(yield* run).toEqual([told, "no space", told])
      expect(events("CheckpointCommitted")).toMatchObject([{ step: 2 }])
    })
  )

  it.effect("refuses bad steps, writers and file names", () =>
    Effect.gen(function* () {
      const [messages] = yield* job(
        ({ checkpoints }) =>
          Effect.forEach([{ step: 1.5 }, { step: 1, ranks: [] }, { step: 1, ranks: [4] }, { step: 1 }], (options) =>
            Effect.flip(checkpoints.save(options, (folder) => folder.write("../index.jsonl", "")))
          ),
        { worldSize: 1 }
      ).run
      expect(messages.map(({ reason }) => reason).join()).toMatch(/whole number.*0 to 0.*0 to 0.*not a name inside/)
    })
  )
})

describe("resuming", () => {
  it.effect("gives a slow rank the same checkpoint, intact, though a lone writer has gone on", () =>
    Effect.gen(function* () {
      const { run } = job(
        (it) =>
          Effect.gen(function* () {
            if (it.group.attempt === 0) return yield* Effect.andThen(saveShard(it, 1), Effect.fail("boom"))
            yield* Effect.sleep(`${it.group.rank} minutes`)
            const latest = yield* yield* it.checkpoints.latest
            const content = yield* latest.readString("shards/0")
            for (const step of [2, 3]) yield* saveShard(it, step, [0])
            return [content, yield* resumedStep(it)]
          }),
        { restart: 1, checkpoints: { keep: 1 } }
      )
      expect(yield* run).toEqual(Array(3).fill(["1", 3]))
    })
  )

  /** Saves steps 1 to 3. The checkpoints of the `poisoned` steps fail the attempt that made them, and all after. */
  const poisoning = (poisoned: Array<number>) => (it: Services) =>
    Effect.gen(function* () {
      const from = yield* resumedStep(it)
      if (poisoned.includes(from)) return yield* Effect.fail("the loss is NaN")
      if (from > 0) return from
      for (const step of [1, 2, 3]) yield* saveShard(it, step)
      return yield* Effect.fail("the loss is NaN")
    })

  it.effect("rolls back past each checkpoint from which attempts keep failing", () =>
    Effect.gen(function* () {
      const { run, events } = job(poisoning([2, 3]), { restart: 9, checkpoints: { rollbackAfter: 2 } })
      expect(yield* run).toEqual([1, 1, 1])
      expect(events("CheckpointResumed").map(({ step }) => step)).toEqual([3, 3, 2, 2, 1])
      expect(events("CheckpointSetAside")).toMatchObject([3, 2].map((step) => ({ step, failures: 2 })))
    })
  )

  it.effect("stops rather than roll back to nothing", () =>
    Effect.gen(function* () {
      const error = yield* job(poisoning([1, 2, 3]), { restart: 9, checkpoints: { rollbackAfter: 1 } }).failure
      expect(error._tag).toBe("CheckpointManagerInitializationError")
      expect(error.message).toContain("no earlier one to roll back to")
    })
  )

  it.effect("points out the repetition when there is no rollback", () =>
    Effect.gen(function* () {
      const { failure, events } = job(poisoning([3]), { restart: 3 })
      yield* failure
      const notes = events("AttemptDecided").map(
        ({ verdict: { outcome } }) =>
          "notes" in outcome && outcome.notes.filter((note) => note.includes("--rollback-after")).join()
      )
      expect(notes).toEqual([
        "",
        "",
        expect.stringMatching(/^2 attempts in a row/),
        expect.stringMatching(/^3 .*step 3/)
      ])
    })
  )

  it.effect("does not hold it against a checkpoint that attempts go on to save, or cannot save", () =>
    Effect.gen(function* () {
      const { failure, events } = job(
        (it) =>
          Effect.gen(function* () {
            const from = yield* resumedStep(it)
            if (from === 3) yield* it.checkpoints.save({ step: 4 }, () => Effect.fail("no space"))
            yield* Effect.andThen(saveShard(it, from + 1), Effect.fail("boom"))
          }),
        { restart: 5, checkpoints: { rollbackAfter: 1 } }
      )
      yield* failure
      expect(events("CheckpointResumed").map(({ step }) => step)).toEqual([1, 2, 3, 3, 3])
    })
  )
})

describe("shouldStop", () => {
  const signalAfter = (millis: number) =>
    Effect.provideService(Shutdown, {
      requested: Effect.as(Effect.sleep(millis), "SIGTERM"),
      hurried: Effect.never,
      forwarded: Stream.empty
    })

  const train = (pace: (rank: number) => number, steps: number) => (it: Services) =>
    Effect.gen(function* () {
      for (let step = 1; step <= steps; step++) {
        yield* Effect.sleep(pace(it.group.rank))
        if (yield* it.checkpoints.shouldStop) return yield* saveShard(it, step)
      }
      return "finished"
    })

  it.effect.prop(
    "stops ranks of any pace at one step, and spends no restart",
    {
      paces: FastCheck.array(FastCheck.integer({ min: 5, max: 200 }), { minLength: 3, maxLength: 3 }),
      at: FastCheck.integer({ min: 0, max: 100 })
    },
    ({ at, paces }) =>
      Effect.gen(function* () {
        const fastest = Math.min(...paces)
        const { failure, events } = job(
          train((rank) => paces[rank], 1000),
          { restart: 3 }
        )
        expect((yield* signalAfter(fastest + 1 + at)(failure))._tag).toBe("JobInterruptedError")
        expect(events("AttemptStarted")).toHaveLength(1)
        expect(events("Notice")).toEqual([])
        const [{ step }] = events("CheckpointCommitted")
        expect(step - Math.ceil((fastest + 1 + at) / fastest)).toBeOneOf([0, 1])
      }),
    { fastCheck: { seed: 5, numRuns: 20 } }
  )

  it.effect("commits the save of a lone writer whose peers fail once they are told", () =>
    Effect.gen(function* () {
      const { failure, events } = job((it) =>
        Effect.gen(function* () {
          while (!(yield* it.checkpoints.shouldStop)) yield* Effect.sleep(10)
          if (it.group.rank > 0) return yield* Effect.fail("pre-empted")
          yield* it.checkpoints.save({ step: 1, ranks: [0] }, () => Effect.sleep("10 seconds"))
        })
      )
      expect((yield* signalAfter(25)(failure))._tag).toBe("JobInterruptedError")
      expect(events("CheckpointCommitted")).toHaveLength(1)
      expect(events("AttemptDecided")[0].at - events("AttemptStarted")[0].at).toBeLessThan(11_000)
    })
  )

  it.effect("waits for no other rank while no stop is pending", () =>
    Effect.gen(function* () {
      const done = yield* Deferred.make<void>()
      const { run } = job(({ checkpoints, group }) =>
        group.rank > 0
          ? done
          : Effect.tap(Effect.replicateEffect(checkpoints.shouldStop, 3), Deferred.succeed(done, undefined))
      )
      expect((yield* run)[0]).toEqual([false, false, false])
    })
  )

  it.effect("lets a job succeed that finishes before it is told", () =>
    Effect.gen(function* () {
      const { run } = job(train((rank) => 10 + 100 * rank, 5))
      expect(yield* signalAfter(200)(run)).toEqual(Array(3).fill("finished"))
    })
  )

  it.effect("gives a save no more than the grace period", () =>
    Effect.gen(function* () {
      const { failure, events } = job((it) => Effect.andThen(it.checkpoints.shouldStop, Effect.never))
      expect((yield* signalAfter(1000)(failure))._tag).toBe("JobInterruptedError")
      expect(events("AttemptDecided")[0].at - events("AttemptStarted")[0].at).toBe(31_000)
    })
  )
})
