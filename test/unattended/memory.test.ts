import { describe, expect, it } from "@effect/vitest"
import { Effect, Mailbox } from "effect"
import * as MemoryJournal from "../../src/layers/journal/MemoryJournal.js"
import * as RuleWatchdog from "../../src/layers/watchdog/RuleWatchdog.js"
import { runVirtually } from "../../src/programs/testing/virtualTime.js"
import type { JournalEntry } from "../../src/services/Journal.js"
import { Watchdog } from "../../src/services/Watchdog.js"
import type { WorkerEvent } from "../../src/services/WorkerGroup.js"
import { startScript } from "../cli/support.js"
import { readEvents, until } from "../support/job.js"
import { lacks } from "../support/tools.js"

/** The warnings about a node that uses these gigabytes of 100, a minute apart. Its one rank has them all, or else `own`. */
const warningsOf = Effect.fnUntraced(function* (gigabytes: ReadonlyArray<number>, own?: number) {
  const warnings: Array<string> = []
  const write = (entry: JournalEntry) =>
    Effect.sync(() => void (entry._tag === "Notice" && entry.topic === "memory" && warnings.push(entry.message)))
  const job = Effect.gen(function* () {
    const events = yield* Mailbox.make<WorkerEvent>()
    const readings = gigabytes.map(
      (used): WorkerEvent => ({
        _tag: "Measured",
        rank: 0,
        bytes: (own ?? used) * 1e9,
        free: (100 - used) * 1e9,
        limit: 100e9
      })
    )
    const exit: WorkerEvent = { _tag: "Exited", rank: 0, code: 0, signal: null, lastOutput: "", outOfMemory: false }
    yield* events.offer({ _tag: "Started", rank: 0, pid: 100, mustBeReady: false, warm: false, onTrial: false })
    yield* Effect.fork(Effect.forEach([...readings, exit], (event) => Effect.delay(events.offer(event), "1 minute")))
    const nodes = [{ host: "here", firstRank: 0, size: 1 }]
    const attempt = { runId: "", number: 0, restarts: 0, worldSize: 1, nodes, nodeRank: 0, ranks: [0] }
    return yield* (yield* Watchdog).watch({ ...attempt, master: undefined }, { events, command: () => Effect.void })
  }).pipe(Effect.scoped, Effect.provide(RuleWatchdog.layer({})), Effect.provide(MemoryJournal.layer({ write })))
  expect((yield* runVirtually(job, 1)).exit).toMatchObject({ value: { _tag: "Succeeded" } })
  return warnings
})

it.effect("growth toward the limit is warned of once, with the time that is left", () =>
  Effect.gen(function* () {
    expect(yield* warningsOf([56, 60, 64, 68, 72, 76, 80, 84])).toEqual([
      "the memory of rank 0 grew from 64 GB to 76 GB in 3 min. On here, 24 GB of 100 GB are left, which lasts about 6 min at this rate"
    ])
  })
)

it.effect("so is growth outside the rank's largest process, as in a loader's workers", () =>
  Effect.gen(function* () {
    expect(yield* warningsOf([64, 68, 72, 76, 80], 10)).toEqual([
      expect.stringMatching(/^the memory in use grew from 64 GB to 76 GB in 3 min.* about 6 min/)
    ])
  })
)

it.effect("memory that is high, rises and falls, or grows far from the limit, is not", () =>
  Effect.gen(function* () {
    const healthy = [Array(8).fill(90), [70, 80, 90, 70, 80, 90, 70, 80], [10, 20, 30, 40, 50, 60]]
    expect(yield* Effect.forEach(healthy, (each) => warningsOf(each))).toEqual([[], [], []])
  })
)

describe.skipIf(lacks("python"))("a real rank", () => {
  it("has its last reading in the verdict of a kill", async () => {
    const job = startScript(
      "import os, time\nheld = b'x' * 300_000_000\nprint('pid', os.getpid())\ntime.sleep(200)",
      ""
    )
    const [, pid] = await job.waitFor(/pid (\d+)\n/)
    await until("a reading", () => readEvents(job.runDir).some(({ megabytes }) => megabytes?.[0] >= 300))
    process.kill(Number(pid), "SIGKILL")
    expect((await job.finished).stderr).toMatch(/At the last reading, rank 0 had 3\d\d MB of memory/)
  })
})
