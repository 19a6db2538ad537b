/** What every `WorkerGroup` must do. A check fails by throwing, as `node:assert` does. */
import * as assert from "node:assert/strict"
import { hostname } from "node:os"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Predicate from "effect/Predicate"
import * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import { assertMatches } from "./assertMatches.js"
import type { Job, JobOptions } from "./job.js"
import type { WorkerName } from "./workers.js"

interface Kit {
  readonly job: (name: WorkerName, options?: JobOptions) => Effect.Effect<Job, never, Scope.Scope>
  /** Longer than any healthy rank keeps the others waiting. */
  readonly deadline: Duration.Duration
}

export interface Definition {
  readonly name: string
  /** It applies only to a group that has this feature. */
  readonly needs?: "inPlace" | "isolated"
  readonly run: (kit: Kit) => Effect.Effect<void, never, Scope.Scope>
}

const check = (
  name: string,
  body: (kit: Kit) => Effect.fn.Return<void, never, Scope.Scope>,
  needs?: Definition["needs"]
): Definition => ({ name, run: (kit) => Effect.gen(() => body(kit)), ...(needs && { needs }) })

const until = (holds: () => boolean) =>
  Effect.repeat(Effect.sync(holds), { until: (held) => held, schedule: Schedule.spaced("20 millis") })

const isAlive = (pid: number) => Effect.isSuccess(Effect.try(() => process.kill(pid, 0)))

const isFinalized = (line: string) => line.startsWith("finalized")
const allFinalized = ["finalized 0", "finalized 1", "finalized 2"]

const firstOutcome = ({ events }: Job) => events("AttemptDecided")[0]?.verdict.outcome

const blames = (what: string, name: WorkerName, expected: object) =>
  check(`blames the right rank, with no deadline set: ${what}`, function* ({ job }) {
    const { failure } = yield* job(name, { monitorInterval: 20, worldSize: name === "mismatch" ? 3 : 2 })
    assertMatches(yield* failure, { ...expected, ranks: [1] })
  })

export const definitions: ReadonlyArray<Definition> = [
  check("runs every collective, in the world and in subgroups", function* ({ job }) {
    const pair = { first: 1, afterDestroy: "CollectiveAbortedError", again: 3 }
    assert.deepEqual(
      yield* (yield* job("collectives")).results,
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
  }),

  check("keeps a failure's typed value, for the caller and for the restart schedule", function* ({ job }) {
    const seen: Array<unknown> = []
    const restart = Schedule.recurs(1).pipe(Schedule.tapInput((error) => Effect.sync(() => seen.push(error))))
    const { failure, notes } = yield* job("typedFailure", { restart, worldSize: 2 })
    const error = yield* failure
    assertMatches(error, { _tag: "UserExceptionWithTraceback", ranks: [1], host: hostname(), expected: true })
    assert.equal(seen.length, 2, `the restart schedule was given ${seen.length} failures, not 2`)
    for (const one of [error, ...seen]) {
      const value = Predicate.hasProperty(one, "error") ? one.error : undefined
      assert.ok(value instanceof Error, "the failure's value was not decoded: give both sides Conformance.schemas")
      assert.deepEqual({ ...value }, { _tag: "BadBatch", batch: 7n, at: new Date(5) })
    }
    assert.deepEqual(notes().filter(isFinalized), ["finalized 0", "finalized 0", "finalized 1", "finalized 1"])
  }),

  check("keeps the user's frames of a defect", function* ({ job }) {
    // Vitest's source maps rename the frames of its own process, and a bundler may number a name.
    const traceback = /at (loadBatch\d* \(|\S*workers\.[jt]s:\d+)/
    const { failure } = yield* job("defect", { worldSize: 2 })
    assertMatches(yield* failure, { ranks: [1], summary: "RangeError: no such batch", expected: false, traceback })
  }),

  check("names the first cause although a clean-up fails, and keeps both reports", function* ({ job }) {
    const { events, failure, notes } = yield* job("failingCleanUp")
    assertMatches(yield* failure, { ranks: [1], error: "the first cause" })
    assertMatches(events("RankFailed"), [
      { rank: 1, host: hostname(), summary: "the first cause" },
      { rank: 1, host: hostname(), summary: /the clean-up broke/ }
    ])
    assert.deepEqual(notes().filter(isFinalized), allFinalized)
  }),

  check("ends the job on a signalled error that forbids a retry", function* ({ job }) {
    const { events, failure } = yield* job("signal", { restart: 5, worldSize: 2 })
    assertMatches(yield* failure, { _tag: "UserExceptionWithTraceback", ranks: [1], error: "bad config" })
    assertMatches(events("AttemptStarted"), [{ worldSize: 2 }])
  }),

  blames("one that leaves", "leaves", { _tag: "WorkerExitedError", code: 0 }),
  blames("one that makes another call", "mismatch", { _tag: "CollectiveMismatchError", round: 2 }),
  blames("an unhealthy one", "unhealthy", {
    _tag: "WorkerHealthCheckFailedError",
    check: "disk",
    failure: "Error: it is full"
  }),
  blames("one that overruns a section", "overrun", { _tag: "SectionTimeoutError", section: "eval" }),

  check("gives each rank a device stream", function* ({ job }) {
    assert.deepEqual(yield* (yield* job("stream", { worldSize: 2 })).results, [0, 1])
  }),

  check("warns of a missing root, then times out, and says where it is", function* ({ deadline, job }) {
    const hangWarn = Duration.min(500, Duration.times(deadline, 0.7))
    const run = yield* job("rootMissing", { hangWarn, collectiveTimeout: deadline, worldSize: 2 })
    assertMatches(yield* run.failure, { _tag: "BroadcastCollectiveTimeoutError", ranks: [0], missingRanks: [0] })
    const warning = run.events("Notice").find(({ message }) => message.includes("rank 0 has not reached broadcast"))
    assertMatches({ warning }, { warning: { ranks: [0] } })
    const outcome = firstOutcome(run)
    const inspected = outcome?._tag === "Failed" ? outcome.stacks.find(({ ranks }) => ranks.includes(0)) : undefined
    assertMatches({ inspected }, { inspected: { ranks: [0], stack: /loadData/ } })
  }),

  check("runs every finalizer and leaves no process when launch is interrupted", function* ({ job }) {
    const { notes, results } = yield* job("waits")
    const fiber = yield* Effect.fork(results)
    yield* Effect.raceFirst(
      until(() => notes().length === 3),
      Fiber.join(fiber)
    )
    const pids = notes().map((line) => Number(line.split(" ")[1]))
    yield* Fiber.interrupt(fiber)
    assert.deepEqual(notes().filter(isFinalized), allFinalized)
    const others = pids.filter((pid) => pid !== process.pid)
    const left = yield* Effect.filter(others, isAlive)
    assert.deepEqual(left, [], `the processes ${left.join(", ")} outlived the job`)
  }),

  check("keeps nothing unless recovery is in place", function* ({ job }) {
    const { results } = yield* job("streamSticksOnce", { restart: 1, worldSize: 2 })
    assert.deepEqual(yield* results, Array(2).fill({ survived: false, steps: [0], resumeFrom: 0 }))
  }),

  check(
    "recovers in place from a hung collective: only the lost rank forgets",
    function* ({ deadline, job }) {
      const options = { recovery: "in-place", restart: 1, collectiveTimeout: deadline } as const
      const { notes, results } = yield* job("hangsOnce", options)
      assert.deepEqual(yield* results, [
        { survived: true, steps: [0, 1, 2, 3], resumeFrom: 0 },
        { survived: false, steps: [0], resumeFrom: 0 },
        { survived: true, steps: [0, 1, 2], resumeFrom: 0 }
      ])
      assert.deepEqual(notes().filter(Predicate.not(isFinalized)), [
        "interrupted 0",
        "interrupted 2",
        "released 0 of attempt 0",
        "released 1 of attempt 0",
        "released 1 of attempt 1",
        "released 2 of attempt 0"
      ])
    },
    "inPlace"
  ),

  check(
    "recovers in place from a stuck stream, and agrees on the lowest step",
    function* ({ job }) {
      const run = yield* job("streamSticksOnce", { recovery: "in-place", restart: 1 })
      assertMatches(yield* run.results, Array(3).fill({ survived: true, resumeFrom: 2 }))
      assertMatches(firstOutcome(run), { error: { _tag: "StreamSyncTimeoutError", ranks: [1] } })
    },
    "inPlace"
  ),

  check(
    "catches a rank whose event loop is blocked, and ends it by force",
    function* ({ deadline, job }) {
      const options = { healthCheckTimeout: deadline, shutdownTimeout: 100, worldSize: 2 }
      const { failure, openConnections } = yield* job("blocksLoop", options)
      assertMatches(yield* failure, { _tag: "WorkerHealthCheckTimeoutError", check: "liveness", ranks: [1] })
      yield* Effect.timeoutOption(
        until(() => openConnections() === 0),
        deadline
      )
      assert.equal(openConnections(), 0, "the blocked rank outlived the job")
    },
    "isolated"
  )
]
