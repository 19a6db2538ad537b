import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs"
import { hostname, tmpdir } from "node:os"
import { join } from "node:path"
import { afterAll, beforeAll, describe, expect, it } from "@effect/vitest"
import { ConfigProvider, Effect, Fiber, Logger, LogLevel, Schedule, Stream } from "effect"
import { type JournalEntry, type LaunchOptions, launch } from "effect-regroup"
import { build } from "esbuild"
import { isAlive, root, until, workspace } from "../support/job.js"
import { BadBatch, type WorkerName, workers } from "./workers.js"

const folder = mkdtempSync(join(tmpdir(), "regroup-test-"))
const module = join(folder, "main.mjs")

// A bundle starts several times faster than the sources do.
beforeAll(async () => {
  const alias = { "effect-regroup": join(root, "src/index.ts") }
  const entryPoints = [join(root, "test/library/main.ts")]
  await build({ entryPoints, alias, outfile: module, bundle: true, platform: "node", format: "esm" })
})
afterAll(() => rmSync(folder, { recursive: true, force: true }))

const job = (kind: "fibers" | "processes", name: WorkerName, given: LaunchOptions = {}) => {
  const NOTES = join(workspace(), "notes")
  writeFileSync(NOTES, "")
  const events: Array<JournalEntry> = []
  const observe = Stream.runForEach((event: JournalEntry) => Effect.sync(() => events.push(event)))
  const options = { worldSize: 3, observe, ...given }
  const run = (
    kind === "fibers"
      ? Effect.withConfigProvider(launch(workers[name], options), ConfigProvider.fromJson({ NOTES }))
      : launch({ module, args: [name], env: { NOTES } }, { ...options, error: BadBatch, standby: false })
  ).pipe(Logger.withMinimumLogLevel(LogLevel.Error))
  return {
    run,
    failure: Effect.flip(run),
    notes: () => readFileSync(NOTES, "utf8").split("\n").slice(0, -1).sort(),
    events: (tag: JournalEntry["_tag"]) => events.filter(({ _tag }) => _tag === tag)
  }
}

describe.each(["fibers", "processes"] as const)("workers as %s", (kind) => {
  it.live("run every collective, in the world and in subgroups", () =>
    Effect.gen(function* () {
      const pair = { first: 1, afterDestroy: "CollectiveAbortedError", again: 3 }
      expect(yield* job(kind, "collectives").run).toStrictEqual(
        [null, pair, pair].map((pair) => ({
          seed: 42,
          date: new Date(7),
          losses: [0.5, Number.NaN, -Infinity],
          ordered: 0,
          mean: Float32Array.of(1, 2),
          max: Int16Array.of(0, 2),
          pair,
          misuse: Array(4).fill("CollectiveUsageError"),
          stillUsable: 3
        }))
      )
    })
  )

  it.live("keep a failure's typed value, for the caller and for the restart schedule", () =>
    Effect.gen(function* () {
      const seen: Array<unknown> = []
      const restart = Schedule.recurs(1).pipe(Schedule.tapInput((error) => Effect.sync(() => seen.push(error))))
      const { failure, notes } = job(kind, "typedFailure", { restart, worldSize: 2 })
      const error = yield* failure
      expect(error).toMatchObject({ _tag: "UserExceptionWithTraceback", ranks: [1], host: hostname(), expected: true })
      expect(seen).toHaveLength(2)
      for (const one of [error, ...seen]) {
        expect(one.error).toBeInstanceOf(BadBatch)
        expect({ ...one.error }).toEqual({ _tag: "BadBatch", batch: 7n, at: new Date(5) })
      }
      expect(notes().filter((line) => line.startsWith("finalized"))).toHaveLength(4)
    })
  )

  it.live("keep the user's frames of a defect", () =>
    Effect.gen(function* () {
      const error = yield* job(kind, "defect", { worldSize: 2 }).failure
      expect(error).toMatchObject({ ranks: [1], summary: "RangeError: no such batch", expected: false })
      // Vitest's source maps rename the frames of its own process.
      expect(error.traceback).toMatch(kind === "fibers" ? /at \S*workers\.ts:\d+/ : /at loadBatch \(/)
    })
  )

  it.live("name the first cause although a clean-up fails, and keep both reports", () =>
    Effect.gen(function* () {
      const { events, failure, notes } = job(kind, "failingCleanUp")
      expect(yield* failure).toMatchObject({ ranks: [1], error: "the first cause" })
      expect(events("RankFailed")).toMatchObject([
        { rank: 1, host: hostname(), summary: "the first cause" },
        { rank: 1, host: hostname(), summary: expect.stringContaining("the clean-up broke") }
      ])
      expect(notes()).toEqual(expect.arrayContaining(["finalized 0", "finalized 1", "finalized 2"]))
    })
  )

  it.live("end the job on a signalled error that forbids a retry", () =>
    Effect.gen(function* () {
      const { events, failure } = job(kind, "signal", { restart: 5, worldSize: 2 })
      expect(yield* failure).toMatchObject({ _tag: "UserExceptionWithTraceback", ranks: [1], error: "bad config" })
      expect(events("AttemptStarted")).toHaveLength(1)
    })
  )

  it.live.each([
    ["leaves", { _tag: "WorkerExitedError", code: 0 }],
    ["mismatch", { _tag: "CollectiveMismatchError", round: 2 }],
    ["unhealthy", { _tag: "WorkerHealthCheckFailedError", check: "disk", failure: "Error: it is full" }],
    ["overrun", { _tag: "SectionTimeoutError", section: "eval" }]
  ] as const)("blame the right rank, with no deadline set: %s", ([name, expected]) =>
    Effect.gen(function* () {
      const options = { monitorInterval: 20, worldSize: name === "mismatch" ? 3 : 2 }
      expect(yield* job(kind, name, options).failure).toMatchObject({ ...expected, ranks: [1] })
    })
  )

  it.live("give each rank a device stream", () =>
    Effect.gen(function* () {
      expect(yield* job(kind, "stream", { worldSize: 2 }).run).toEqual([0, 1])
    })
  )

  it.live("warn of a missing root, then time out, and say where it is", () =>
    Effect.gen(function* () {
      const { events, failure } = job(kind, "rootMissing", { hangWarn: 500, collectiveTimeout: deadline, worldSize: 2 })
      expect(yield* failure).toMatchObject({ _tag: "BroadcastCollectiveTimeoutError", ranks: [0], missingRanks: [0] })
      expect(events("Notice")).toContainEqual(
        expect.objectContaining({ ranks: [0], message: expect.stringContaining("rank 0 has not reached broadcast") })
      )
      const [{ verdict }] = events("AttemptDecided")
      expect(verdict.outcome.stacks).toContainEqual({ ranks: [0], stack: expect.stringContaining("loadData") })
    })
  )

  it.live("run every finalizer and leave no process when launch is interrupted", () =>
    Effect.gen(function* () {
      const { notes, run } = job(kind, "waits")
      const fiber = yield* Effect.fork(run)
      yield* Effect.promise(() => until("the workers", () => notes().length === 3))
      const pids = notes().map((line) => Number(line.split(" ")[1]))
      yield* Fiber.interrupt(fiber)
      expect(notes().slice(0, 3)).toEqual(["finalized 0", "finalized 1", "finalized 2"])
      expect(pids.filter((pid) => pid !== process.pid && isAlive(pid))).toEqual([])
    })
  )

  it.live("recover in place from a hung collective: only the lost rank forgets", () =>
    Effect.gen(function* () {
      const { notes, run } = job(kind, "hangsOnce", { recovery: "in-place", restart: 1, collectiveTimeout: deadline })
      expect(yield* run).toEqual([
        { survived: true, steps: [0, 1, 2, 3], resumeFrom: 0 },
        { survived: false, steps: [0], resumeFrom: 0 },
        { survived: true, steps: [0, 1, 2], resumeFrom: 0 }
      ])
      expect(notes().filter((line) => !line.startsWith("finalized"))).toEqual([
        "interrupted 0",
        "interrupted 2",
        "released 0 of attempt 0",
        "released 1 of attempt 0",
        "released 1 of attempt 1",
        "released 2 of attempt 0"
      ])
    })
  )

  it.live("recover in place from a stuck stream, and agree on the lowest step", () =>
    Effect.gen(function* () {
      const { events, run } = job(kind, "streamSticksOnce", { recovery: "in-place", restart: 1 })
      expect(yield* run).toMatchObject(Array(3).fill({ survived: true, resumeFrom: 2 }))
      expect(events("AttemptDecided")[0].verdict.outcome.error).toMatchObject({
        _tag: "StreamSyncTimeoutError",
        ranks: [1]
      })
    })
  )

  it.live("keep nothing unless recovery is in place", () =>
    Effect.gen(function* () {
      const { run } = job(kind, "streamSticksOnce", { restart: 1, worldSize: 2 })
      expect(yield* run).toEqual(Array(2).fill({ survived: false, steps: [0], resumeFrom: 0 }))
    })
  )

  const deadline = kind === "fibers" ? 700 : 3000
})

describe("worker processes alone", () => {
  it.live("are caught with a blocked event loop", () =>
    Effect.gen(function* () {
      const options = { healthCheckTimeout: 3000, shutdownTimeout: 100, worldSize: 2 }
      const error = yield* job("processes", "blocksLoop", options).failure
      expect(error).toMatchObject({ _tag: "WorkerHealthCheckTimeoutError", check: "liveness", ranks: [1] })
    })
  )

  it.live("report a throw outside any fiber", () =>
    Effect.gen(function* () {
      const error = yield* job("processes", "throwsInTimer", { worldSize: 2 }).failure
      expect(error).toMatchObject({ ranks: [1], traceback: expect.stringContaining("loadBatch") })
    })
  )

  it.live("keep their pids in place of a restart, when a peer is killed", () =>
    Effect.gen(function* () {
      const { events, notes, run } = job("processes", "killedOnce", { recovery: "in-place", restart: 1 })
      const after = yield* run
      const before = events("RankStarted").slice(0, 3)
      expect(before.map(({ pid }, rank) => pid === after[rank])).toEqual([true, false, true])
      expect(notes()).toContain(`attempt 1 rank 0 pid ${after[0]} env 1`)
      expect(events("AttemptDecided")[0].verdict.outcome.error).toMatchObject({ signal: "SIGKILL", ranks: [1] })
      expect(after.filter(isAlive)).toEqual([])
    })
  )
})
