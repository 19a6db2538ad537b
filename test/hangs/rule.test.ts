import { expect, it } from "@effect/vitest"
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Mailbox from "effect/Mailbox"
import * as MemoryJournal from "../../src/layers/journal/MemoryJournal.js"
import * as RuleWatchdog from "../../src/layers/watchdog/RuleWatchdog.js"
import { runVirtually } from "../../src/programs/testing/virtualTime.js"
import type { JournalEntry } from "../../src/services/Journal.js"
import type { WorkerMessage } from "../../src/services/Protocol.js"
import type { Position } from "../../src/services/protocol/probe.js"
import type { Settings } from "../../src/services/Settings.js"
import { Watchdog } from "../../src/services/Watchdog.js"
import type { WorkerCommand, WorkerEvent } from "../../src/services/WorkerGroup.js"

const ranks = [0, 1, 2]

const position = (count: number, still: number, operation?: string): Position => ({
  _tag: "Position",
  groups: [{ group: "0", count }],
  still,
  samples: 0,
  waited: 0,
  ...(operation && { waits: [{ _tag: "Collective", group: "0", operation, number: count, source: "recorder" }] })
})

/** Runs the real watchdog over probes that report `placeOf` each second and on request, until all finish at `end`. */
const watch = Effect.fnUntraced(function* (
  settings: Partial<Settings>,
  end: number,
  placeOf: (rank: number, now: number) => Position,
  script: Record<number, ReadonlyArray<readonly [number, WorkerMessage]>> = {}
) {
  const journal: Array<JournalEntry> = []
  const inspections: Array<WorkerCommand> = []
  const job = Effect.gen(function* () {
    const events = yield* Mailbox.make<WorkerEvent>()
    const say = (rank: number, message: WorkerMessage) => events.unsafeOffer({ _tag: "Said", rank, message })
    for (const rank of ranks) {
      events.unsafeOffer({ _tag: "Started", rank, pid: 100 + rank, mustBeReady: false, warm: false, onTrial: false })
      say(rank, { _tag: "Hello", version: 1, rank, pid: 100 + rank, client: "python" })
    }
    const command = (command: WorkerCommand) =>
      Effect.map(Clock.currentTimeMillis, (now) => {
        if (command._tag !== "Inspect") return
        inspections.push(command)
        for (const rank of command.ranks) {
          say(rank, placeOf(rank, now))
          events.unsafeOffer({ _tag: "Inspected", rank, state: "sleeping", stack: `stack ${rank}` })
        }
      })
    const probes = Effect.gen(function* () {
      for (let now = 1000; now < end; now += 1000) {
        yield* Effect.sleep(1000)
        for (const [rank, message] of script[now] ?? []) say(rank, message)
        for (const rank of ranks) say(rank, placeOf(rank, now))
      }
      const exit = { _tag: "Exited", code: 0, signal: null, lastOutput: "", outOfMemory: false } as const
      for (const rank of ranks) events.unsafeOffer({ ...exit, rank })
    })
    yield* Effect.forkScoped(probes)
    const nodes = [{ host: "here", firstRank: 0, size: 3 }]
    const attempt = { runId: "", number: 0, restarts: 0, worldSize: 3, nodes, nodeRank: 0, ranks, master: undefined }
    return yield* (yield* Watchdog).watch(attempt, { events, command })
  }).pipe(
    Effect.scoped,
    Effect.provide(RuleWatchdog.layer(settings)),
    Effect.provide(MemoryJournal.layer({ write: (entry) => Effect.sync(() => void journal.push(entry)) }))
  )
  const { elapsed, exit } = yield* runVirtually(job, 1)
  const warnedAt = journal.flatMap((entry) => (entry._tag === "Notice" ? [Math.floor(entry.at / 1000)] : []))
  return { outcome: yield* exit ?? Effect.die("stalled"), seconds: Duration.toSeconds(elapsed), warnedAt, inspections }
})

const twoWaitForRank2 = (rank: number, now: number) => (rank < 2 ? position(6, now, "all_reduce") : position(5, now))

it.effect("only warns about a slow rank by default, ever more rarely, and without disturbing it", () =>
  Effect.gen(function* () {
    const { inspections, outcome, warnedAt } = yield* watch({}, 600_000, twoWaitForRank2)
    expect(outcome._tag).toBe("Succeeded")
    expect(warnedAt.map((at) => Math.floor(at / 10) * 10)).toEqual([60, 120, 240, 480])
    expect(inspections).toEqual(Array(4).fill({ _tag: "Inspect", ranks, last: false }))
  })
)

it.effect("fails at the collective timeout, with every rank's stack", () =>
  Effect.gen(function* () {
    const { outcome, seconds } = yield* watch({ collectiveTimeout: Duration.seconds(90) }, 600_000, twoWaitForRank2)
    expect(outcome).toMatchObject({ error: { _tag: "CollectiveTimeoutError", ranks: [2] }, casualties: [0, 1] })
    expect(outcome).toMatchObject({ stacks: ranks.map((rank) => ({ ranks: [rank], stack: `stack ${rank}` })) })
    expect(Math.floor(seconds)).toBe(90)
  })
)

it.effect("warns of a mismatch that it cannot prove, and names it at the deadline", () =>
  Effect.gen(function* () {
    const placeOf = (rank: number, now: number): Position => ({
      ...position(6, now),
      waits: [{ _tag: "Collective", group: "0", operation: rank ? "gather" : "barrier", number: 6, source: "stack" }]
    })
    expect(yield* watch({}, 100_000, placeOf)).toMatchObject({ outcome: { _tag: "Succeeded" }, warnedAt: [60] })
    const { outcome, seconds } = yield* watch({ collectiveTimeout: Duration.seconds(30) }, 100_000, placeOf)
    expect(outcome).toMatchObject({ error: { _tag: "CollectiveMismatchError", ranks: [0] } })
    expect(Math.floor(seconds)).toBe(30)
  })
)

it.effect("gives a rank whose Python is shutting down a while longer to exit", () =>
  Effect.gen(function* () {
    const placeOf = (rank: number, now: number): Position =>
      rank === 2 ? { ...position(5, now), phase: "exiting" } : position(6, now, "all_reduce")
    const { outcome, seconds } = yield* watch({ collectiveTimeout: Duration.seconds(3) }, 100_000, placeOf)
    expect(outcome).toMatchObject({ error: { ranks: [2] } })
    expect(Math.floor(seconds)).toBe(13)
  })
)

it.effect("starts the clock when the late rank leaves its section", () =>
  Effect.gen(function* () {
    const { seconds, warnedAt } = yield* watch({ collectiveTimeout: Duration.seconds(10) }, 600_000, twoWaitForRank2, {
      1000: [[2, { _tag: "EnterSection", id: 1, name: "eval", timeout: null }]],
      300000: [[2, { _tag: "LeaveSection", id: 1 }]]
    })
    expect([Math.floor(seconds), warnedAt]).toEqual([310, []])
  })
)

it.effect("fails on a mismatch within 5 s, with no flags", () =>
  Effect.gen(function* () {
    const run = yield* watch({}, 600_000, (rank, now) => position(6, now, rank === 1 ? "broadcast" : "all_reduce"))
    expect(run.outcome).toMatchObject({ error: { _tag: "CollectiveMismatchError", ranks: [1], round: 6 } })
    expect(run.seconds).toBeLessThan(3)
  })
)

it.effect("believes fresh answers over an old report", () =>
  Effect.gen(function* () {
    // On the second, rank 2 seems never to have moved. Asked in between, it has.
    const placeOf = (rank: number, now: number) =>
      rank === 2 && now % 1000 !== 0 ? position(5, 0) : twoWaitForRank2(rank, now)
    const { inspections, outcome } = yield* watch({ collectiveTimeout: Duration.millis(5100) }, 9000, placeOf)
    expect([outcome._tag, inspections.length]).toEqual(["Succeeded", 1])
  })
)

it.effect("counts collectives as progress, and excuses a rank that waits", () =>
  Effect.gen(function* () {
    const placeOf = (rank: number, now: number) =>
      now < 50_000 ? position(now, 0) : twoWaitForRank2(rank, now - 50_000)
    const ready = ranks.map((rank) => [rank, { _tag: "Ready" }] as const)
    const { outcome, seconds } = yield* watch({ progressTimeout: Duration.seconds(10) }, 600_000, placeOf, {
      1000: ready
    })
    expect(outcome).toMatchObject({ error: { check: "progress", ranks: [2] } })
    expect(Math.floor(seconds)).toBe(60)
  })
)

/** The ranks in `inTorch` wait in an all_reduce from the start, and the others in Regroup's barrier. */
const split = (settings: Partial<Settings>, inTorch: ReadonlyArray<number>) => {
  const join = { _tag: "Join", group: "world", round: 1, operation: { _tag: "barrier" } } as const
  const placeOf = (rank: number, now: number) =>
    inTorch.includes(rank) ? position(6, now, "all_reduce") : position(5, now)
  const said = ranks.map((rank) => [rank, inTorch.includes(rank) ? ({ _tag: "Ready" } as const) : join] as const)
  return watch(settings, 30_000, placeOf, { 1000: said })
}

it.effect("blames the minority in a deadlock of torch's collective and Regroup's, at either deadline", () =>
  Effect.gen(function* () {
    for (const limit of ["collectiveTimeout", "progressTimeout"]) {
      for (const inTorch of [[1], [0, 2]]) {
        const { outcome } = yield* split({ [limit]: Duration.seconds(10) }, inTorch)
        const message = expect.stringMatching(new RegExp(`deadlock: .*Regroup's barrier #1.*${limit}`))
        expect(outcome).toMatchObject({ error: { _tag: "CollectiveTimeoutError", ranks: [1], message } })
      }
    }
  })
)

it.effect("warns once of that deadlock, and not once for each side", () =>
  Effect.gen(function* () {
    expect((yield* split({ hangWarn: Duration.seconds(20) }, [1])).warnedAt).toEqual([21])
  })
)
