/** Runs the real watchdog, with `auto` deadlines, over the probes of an uneven job. */
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Mailbox from "effect/Mailbox"
import * as Random from "effect/Random"
import * as MemoryJournal from "../../src/layers/journal/MemoryJournal.js"
import * as RuleWatchdog from "../../src/layers/watchdog/RuleWatchdog.js"
import { runVirtually } from "../../src/programs/testing/virtualTime.js"
import type { JournalEntry } from "../../src/services/Journal.js"
import type { WorkerMessage } from "../../src/services/Protocol.js"
import { Watchdog } from "../../src/services/Watchdog.js"
import type { WorkerCommand, WorkerEvent } from "../../src/services/WorkerGroup.js"

const ranks = [0, 1, 2]

/** The one sign of work that a paused rank gives, if any. */
const signs = ["cpu", "io", "stack", "kernel"] as const
type Sign = (typeof signs)[number] | "none"

/** Steps of some length, or a pause of the `late` ranks, which the others wait for. Times are in seconds. */
export type Phase =
  | { readonly seconds: number; readonly step: number }
  | { readonly seconds: number; readonly late: ReadonlyArray<number>; readonly sign: Sign }

const watchAttempt = Effect.fnUntraced(function* (number: number, phases: ReadonlyArray<Phase>) {
  const events = yield* Mailbox.make<WorkerEvent>()
  const say = (rank: number, message: WorkerMessage) => events.unsafeOffer({ _tag: "Said", rank, message })
  /** For how many seconds each rank has given each sign. */
  const work = new Map<string, number>()
  const workOf = (rank: number, sign: Sign) => work.get(`${rank} ${sign}`) ?? 0
  const began = yield* Clock.currentTimeMillis
  let [count, movedAt, phase] = [0, began, phases[0]]

  const signOf = (rank: number): Sign =>
    phase && "late" in phase ? (phase.late.includes(rank) ? phase.sign : "none") : "cpu"
  const sayPosition = (rank: number, now: number) => {
    const waits = phase !== undefined && "late" in phase && !phase.late.includes(rank)
    const number = count + Number(waits)
    say(rank, {
      _tag: "Position",
      groups: [{ group: "0", count: number }],
      still: now - movedAt,
      samples: 0,
      waited: 0,
      ...(waits && { waits: [{ _tag: "Collective", group: "0", operation: "all_reduce", number, source: "recorder" }] })
    })
  }
  const command = (command: WorkerCommand) =>
    Effect.map(Clock.currentTimeMillis, (now) => {
      for (const rank of command._tag === "Inspect" ? command.ranks : []) {
        const [cpu, io, stack] = [workOf(rank, "cpu"), workOf(rank, "io"), workOf(rank, "stack")]
        // The probe itself uses a little CPU time, and writes a little.
        const usage = { cpu: 500 * cpu + 0.01 * now, io: 50_000 * io + 0.5 * now, inKernel: signOf(rank) === "kernel" }
        sayPosition(rank, now)
        events.unsafeOffer({ _tag: "Inspected", rank, state: "sleeping", stack: `line ${stack}`, usage })
      }
    })

  const probes = Effect.gen(function* () {
    for (const rank of ranks) {
      events.unsafeOffer({ _tag: "Started", rank, pid: 100 + rank, mustBeReady: false, warm: false, onTrial: false })
      say(rank, { _tag: "Hello", version: 1, rank, pid: 100 + rank, client: "python" })
      say(rank, { _tag: "Ready" })
    }
    for (phase of phases) {
      count += 2
      movedAt = yield* Clock.currentTimeMillis
      for (let second = 1; second <= phase.seconds; second++) {
        yield* Effect.sleep(1000)
        const now = yield* Clock.currentTimeMillis
        if ("step" in phase && now - movedAt >= 1000 * phase.step) [count, movedAt] = [count + 1, now]
        for (const rank of ranks) {
          work.set(`${rank} ${signOf(rank)}`, workOf(rank, signOf(rank)) + 1)
          sayPosition(rank, now)
        }
      }
    }
    const exit = { _tag: "Exited", code: 0, signal: null, lastOutput: "", outOfMemory: false } as const
    for (const rank of ranks) events.unsafeOffer({ ...exit, rank })
  })
  yield* Effect.forkScoped(probes)
  const nodes = [{ host: "here", firstRank: 0, size: ranks.length }]
  const attempt = { runId: "", number, restarts: 0, worldSize: 3, nodes, nodeRank: 0, ranks, master: undefined }
  const outcome = yield* (yield* Watchdog).watch(attempt, { events, command })
  /** `waited` is the time for which its last phase had stood, in seconds. */
  return { outcome, waited: ((yield* Clock.currentTimeMillis) - movedAt) / 1000 }
}, Effect.scoped)

/** Gives how each attempt ended, and what was said of the deadline. */
export const watchUneven = Effect.fnUntraced(function* (...attempts: ReadonlyArray<ReadonlyArray<Phase>>) {
  const said: Array<string> = []
  const write = (entry: JournalEntry) =>
    Effect.sync(() => void (entry._tag === "Notice" && entry.topic === "deadline" && said.push(entry.message)))
  const job = Effect.forEach(attempts, (phases, number) => watchAttempt(number, phases)).pipe(
    Effect.provide(RuleWatchdog.layer({ collectiveTimeout: "auto", progressTimeout: "auto" })),
    Effect.provide(MemoryJournal.layer({ write }))
  )
  const { exit } = yield* runVirtually(job, 1)
  return { ends: yield* exit ?? Effect.die("stalled"), said }
})

/** As many short values as long ones. */
const spread = (least: number, most: number) =>
  Effect.map(Random.nextRange(Math.log(least), Math.log(most)), (power) => Math.round(Math.exp(power)))

/**
 * Steps of 1 s to 5 min, with pauses between them. A pause with work in it takes up to 25 min at first, and later up to
 * 4 times the longest before. One with none takes up to 2 min.
 */
const healthyJob = Effect.gen(function* () {
  const step = yield* spread(1, 300)
  const phases: Array<Phase> = []
  let longest = 0
  for (let pauses = yield* Random.nextIntBetween(2, 7); pauses > 0; pauses--) {
    const sign = yield* Random.choice([...signs, "none"] as const)
    const late = yield* Random.choice([[0], [2], [0, 1], ranks] as const)
    const seconds = yield* spread(20, sign === "none" ? 120 : Math.max(1500, 4 * longest))
    longest = Math.max(longest, seconds)
    phases.push({ seconds, late, sign }, { seconds: step * (yield* spread(2, 10)) + 20, step })
  }
  return phases
})

/** A healthy job must finish. The same job with a hang at its end must be ended for that, and with its rank blamed. */
export const simulateDeadlines = Effect.fnUntraced(function* (seed: number) {
  const phases = yield* Effect.withRandom(healthyJob, Random.make(seed))
  const hang: ReadonlyArray<Phase> = [
    { seconds: 20, step: 1 },
    { seconds: 3600, late: [1], sign: "none" }
  ]
  const { ends, said } = yield* watchUneven([...phases, ...hang])
  const { outcome, waited = 0 } = ends[0] ?? {}
  const blamed = outcome?._tag === "Failed" ? outcome.error.ranks.join() : undefined
  // A rank that has once stood still for long is given twice that.
  const stillest = Math.max(...phases.map((phase) => ("late" in phase && phase.sign === "none" ? phase.seconds : 0)))
  const violations = [
    blamed === undefined && "the hang was missed",
    blamed !== undefined && blamed !== "1" && `a false alarm blamed rank ${blamed}`,
    waited > Math.max(180, 2 * stillest + 30) && `the attempt was ended after ${waited} s`
  ].filter((violation) => violation !== false)
  return { transcript: [...phases.map((phase) => JSON.stringify(phase)), ...said], violations }
})
