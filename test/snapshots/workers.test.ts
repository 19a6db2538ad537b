import { readdirSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber, Layer, Logger, LogLevel, Schedule, Schema, Stream, TestClock } from "effect"
import {
  Checkpoints,
  Collective,
  FiberWorkerGroup,
  FixedDevices,
  type JournalEntry,
  type LaunchOptions,
  LocalRendezvous,
  launch,
  MemoryJournal,
  Monitor,
  RuleWatchdog,
  Shutdown,
  Snapshots,
  start,
  supervise
} from "effect-regroup"
import { TestWorker } from "effect-regroup/testing"
import { CheckpointStorage } from "../../src/layers/checkpoint-store/CheckpointStorage.js"
import { makeMemoryStorage } from "../../src/layers/checkpoint-store/memoryStorage.js"
import { aroundEach, StorageError } from "../../src/layers/checkpoint-store/storage.js"
import { root, workspace } from "../support/job.js"

type Place = { readonly attempt: number; readonly rank: number; readonly step: number }

/** Each step takes a second, and adds its number and the rank to the total. */
const counting = (
  count: number,
  during: (place: Place) => Effect.Effect<unknown, unknown, Checkpoints | Monitor>,
  replicated = false
) =>
  Effect.gen(function* () {
    const { attempt, barrier, rank } = yield* Collective
    return yield* (yield* Snapshots).steps(count, { schema: Schema.Number, initial: 0, replicated }, (total, step) =>
      Effect.as(
        Effect.all([Effect.sleep("1 second"), during({ attempt, rank, step }), barrier]),
        total + step + (replicated ? 0 : rank)
      )
    )
  })

const crashAt =
  (...steps: Array<number>) =>
  ({ attempt, rank, step }: Place) =>
    rank === 1 && steps[attempt] === step ? Effect.fail("a crash") : Effect.void

const alwaysCrashAt =
  (at: number) =>
  ({ step }: Place) =>
    step === at ? Effect.fail("a crash") : Effect.void

/** Runs a job under TestClock, on a disk that other jobs of the test share. */
const jobs = (storage = makeMemoryStorage()) => {
  const events: Array<JournalEntry> = []
  const observe = Stream.runForEach((event: JournalEntry) => Effect.sync(() => events.push(event)))
  const options = { worldSize: 2, observe, checkpoints: { directory: "/(memory)" } }
  const drive = <A, E, R>(job: Effect.Effect<A, E, R>) =>
    Effect.fork(job).pipe(
      Effect.provideService(CheckpointStorage, storage),
      Logger.withMinimumLogLevel(LogLevel.Error),
      Effect.zipLeft(TestClock.adjust("1 hour")),
      Effect.flatMap(Fiber.join)
    )
  const run = <A, E, R>(worker: Effect.Effect<A, E, R>, more: LaunchOptions = {}) =>
    drive(launch(worker, { ...options, ...more, checkpoints: { ...options.checkpoints, ...more.checkpoints } }))
  const steps = (tag: JournalEntry["_tag"]) =>
    events.flatMap((it) => (it._tag === tag && "step" in it ? [it.step] : []))
  const warnings = () => events.flatMap((it) => (it._tag === "Notice" && it.level === "warning" ? [it.message] : []))
  const stored = (folder = "") =>
    Effect.map(storage.list(`/(memory)/${folder}`), (names) => names.filter((it) => /step/.test(it)))
  return { run, drive, options, events, steps, warnings, stored }
}

const stopAfter = (millis: number) =>
  Effect.provideService(Shutdown, {
    requested: Effect.runSync(Effect.cached(Effect.as(Effect.sleep(millis), "SIGTERM"))),
    hurried: Effect.never,
    forwarded: Stream.empty
  })

describe("Snapshots.steps", () => {
  it.effect("goes on from the step that failed, and saves only the last state", () =>
    Effect.gen(function* () {
      const { run, steps, warnings } = jobs()
      expect(yield* run(counting(10, crashAt(3, 7)), { restart: 2 })).toEqual([45, 55])
      expect([steps("SnapshotResumed"), steps("CheckpointCommitted"), warnings()]).toEqual([[3, 7], [10], []])
      expect(yield* run(counting(12, crashAt()))).toEqual([66, 78])
      expect(steps("CheckpointResumed")).toEqual([10])
    })
  )

  it.effect("saves at persistEvery with the reported metrics, and retention keeps a snapshot among other saves", () =>
    Effect.gen(function* () {
      const { events, run, stored } = jobs()
      const during = Effect.fnUntraced(function* ({ step }: Place) {
        yield* (yield* Monitor).report({ loss: step })
        if (step >= 9) yield* (yield* Checkpoints).save({ step }, (folder) => folder.write("own", "text"))
        if (step === 12) yield* Effect.fail("a crash")
      })
      yield* Effect.flip(run(counting(20, during), { persistEvery: "4 seconds", checkpoints: { keep: 1 } }))
      expect(events.filter(({ _tag }) => _tag === "CheckpointCommitted").slice(0, 2)).toMatchObject([
        { step: 4, metrics: { loss: 3 } },
        { step: 8, metrics: { loss: 7 } }
      ])
      expect((yield* stored()).map((name) => name.slice(7))).toEqual(["step-12", "step-12"])
      expect(yield* run(counting(20, crashAt()))).toEqual([190, 210])
    })
  )

  it.effect("saves the last snapshot when the job fails for good", () =>
    Effect.gen(function* () {
      const { run, steps } = jobs()
      expect(yield* Effect.flip(run(counting(10, crashAt(6))))).toMatchObject({ error: "a crash" })
      expect(yield* run(counting(10, crashAt()))).toEqual([45, 55])
      expect(steps("CheckpointResumed")).toEqual([6])
    })
  )

  it.effect("loses no step to a stop, and runs nothing after the loop", () =>
    Effect.gen(function* () {
      const { run, steps, warnings } = jobs()
      const made: Array<number> = []
      const worker = counting(10, ({ rank, step }) => Effect.sync(() => rank === 0 && made.push(step)))
      const stopped = run(Effect.zipRight(worker, Effect.die("the loop ended"))).pipe(stopAfter(4500))
      expect(yield* Effect.flip(stopped)).toMatchObject({ _tag: "JobInterruptedError" })
      expect(yield* run(worker)).toEqual([45, 55])
      expect([made, steps("CheckpointResumed"), warnings()]).toEqual([[...Array(10).keys()], [5], []])
    })
  )

  it.effect("sets aside a snapshot that keeps failing, and goes back to the checkpoint before it", () =>
    Effect.gen(function* () {
      const { run, steps, stored } = jobs()
      const options = { restart: 5, persistEvery: "6 seconds", checkpoints: { rollbackAfter: 2, keep: 1 } } as const
      const worker = counting(10, (place) =>
        place.attempt === 0 || place.attempt > 2 ? crashAt(7)(place) : alwaysCrashAt(7)(place)
      )
      expect(yield* run(worker, options)).toEqual([45, 55])
      expect([steps("SnapshotResumed"), steps("CheckpointSetAside"), steps("CheckpointResumed")]).toEqual([
        [7, 7],
        [7],
        [6]
      ])
      expect(yield* stored("set-aside")).toEqual(["000002-step-7"])
    })
  )

  it.effect("points out a snapshot that keeps failing, and does not blame a checkpoint that the job got past", () =>
    Effect.gen(function* () {
      const { events, run, steps } = jobs()
      yield* Effect.flip(run(counting(20, alwaysCrashAt(3)), { restart: 2 }))
      expect(events.findLast(({ _tag }) => _tag === "AttemptDecided")).toMatchObject({
        verdict: {
          outcome: {
            notes: expect.arrayContaining([
              expect.stringContaining("2 attempts in a row have failed from the snapshot of step 3")
            ])
          }
        }
      })
      yield* run(counting(20, crashAt(5, 8, 11)), { restart: 3, checkpoints: { rollbackAfter: 1 } })
      expect(steps("CheckpointSetAside")).toEqual([])
    })
  )

  it.effect("trains on, with one warning, while the disk is full or has stalled", () =>
    Effect.gen(function* () {
      for (const [trouble, words] of [
        [new StorageError({ message: "ENOSPC" }), "was not saved to disk: ENOSPC"],
        [Effect.sleep("90 seconds"), "checkpoints are held up"]
      ] as const) {
        const disk = aroundEach(makeMemoryStorage(), (operation, path, name) =>
          name === "write" && path.endsWith("rank-0.bin") ? Effect.zipRight(trouble, operation) : operation
        )
        const { run, steps, warnings } = jobs(disk)
        expect(yield* run(counting(80, crashAt(75)), { restart: 1, persistEvery: "2 seconds" })).toEqual([3160, 3240])
        expect(steps("SnapshotResumed")).toEqual([75])
        expect(warnings()[0]).toContain(words)
      }
    })
  )

  it.effect("carries a replicated state to a new size, and refuses another before any step", () =>
    Effect.gen(function* () {
      const { drive, options, run, steps } = jobs()
      const resized = Effect.gen(function* () {
        const job = yield* start(counting(10, crashAt(), true), options)
        yield* Effect.delay(job.resize(3), 2500)
        return yield* job.await
      })
      expect(yield* drive(Effect.scoped(resized))).toEqual([45, 45, 45])
      expect(steps("SnapshotResumed")).toEqual([3])

      const other = jobs()
      yield* other.run(counting(2, crashAt()))
      const refused = yield* Effect.flip(
        other.run(
          counting(4, () => Effect.die("a step")),
          { worldSize: 3, restart: 3 }
        )
      )
      expect(refused.message).toContain("has a state for each of 2 ranks, which cannot be carried to 3")
      const changed = Effect.flatMap(Snapshots, (it) =>
        it.steps(20, { schema: Schema.String, initial: "" }, Effect.succeed)
      )
      expect((yield* Effect.flip(run(changed))).message).toContain("does not fit the Schema")
    })
  )

  it.effect("names a rank that never begins, one that stands still, and one that has gone", () =>
    Effect.gen(function* () {
      const only = (other: Effect.Effect<unknown>) =>
        Effect.flatMap(Collective, ({ rank }) => (rank === 1 ? other : counting(5, crashAt())))
      const failure = (worker: Effect.Effect<unknown, unknown, Collective | Snapshots | Checkpoints | Monitor>) =>
        Effect.flip(jobs().run(worker, { collectiveTimeout: "1 minute" }))
      expect(yield* failure(only(Effect.never))).toMatchObject({ _tag: "CollectiveTimeoutError", ranks: [1] })
      expect(yield* failure(only(Effect.void))).toMatchObject({ _tag: "WorkerExitedError", ranks: [1] })
      const apart = Effect.flatMap(Effect.all([Collective, Snapshots]), ([{ rank }, { steps }]) =>
        steps(9, { schema: Schema.Null, initial: null }, (_, step) =>
          Effect.as(rank === 1 && step === 4 ? Effect.never : Effect.sleep(1000), null)
        )
      )
      expect(yield* failure(apart)).toMatchObject({ ranks: [1], operation: "the snapshot of step 5" })
    })
  )

  it.effect("is refused a second time, with one-for-one recovery, and for a state that cannot be copied", () =>
    Effect.gen(function* () {
      const reasonOf = (
        worker: Effect.Effect<unknown, unknown, Collective | Snapshots | Checkpoints | Monitor>,
        options = {}
      ) => Effect.map(Effect.flip(jobs().run(worker, options)), ({ message }) => message)
      const once = counting(2, crashAt())
      expect(yield* reasonOf(Effect.zipRight(once, once))).toContain("a job has one loop of steps")
      expect(yield* reasonOf(once, { recovery: "one-for-one" })).toContain("do not go back to a step together")
      const withFunction = Effect.flatMap(Snapshots, (it) =>
        it.steps(2, { schema: Schema.Any, initial: () => {} }, Effect.succeed)
      )
      expect(yield* reasonOf(withFunction)).toContain("its state cannot be encoded")
    })
  )

  it.effect("goes to disk under supervise without the store, and is a plain loop in a TestWorker", () =>
    Effect.gen(function* () {
      const { drive, events, steps, warnings } = jobs()
      const layers = Layer.mergeAll(
        FiberWorkerGroup.layer(counting(10, crashAt(6))),
        RuleWatchdog.layer({ checkpoints: { directory: "/(memory)" } }),
        LocalRendezvous.layer(),
        FixedDevices.layer(2)
      ).pipe(Layer.provideMerge(MemoryJournal.layer({ write: (entry) => Effect.sync(() => void events.push(entry)) })))
      expect(yield* drive(Effect.provide(supervise({ restart: Schedule.once }), layers))).toEqual([45, 55])
      expect([steps("CheckpointResumed"), warnings()]).toEqual([
        [6],
        [expect.stringContaining("MemorySnapshotStore.layer")]
      ])
      expect(yield* drive(Effect.provide(counting(4, crashAt()), TestWorker.layer()))).toBe(6)
    })
  )

  it.live("brings typed arrays back to processes, from memory and from disk", () =>
    Effect.gen(function* () {
      const runDir = join(workspace(), "run")
      const run = (steps: number) =>
        launch(
          { module: join(root, "test/snapshots/arrays.mjs"), args: [`${steps}`] },
          { worldSize: 2, restart: 1, runDir, persistEvery: "1 hour", snapshotOverhead: 1 }
        )
      expect(yield* run(6)).toEqual([0, 1].map((rank) => ({ from: 4, values: [6 + rank] })))
      expect(yield* run(8)).toEqual([0, 1].map((rank) => ({ from: 6, values: [8 + rank] })))
      expect(readdirSync(join(runDir, "checkpoints")).sort()).toEqual(["000001-step-6", "000002-step-8", "index.jsonl"])
    })
  )
})
