import { describe, expect, it } from "@effect/vitest"
import { Effect, Exit, FastCheck as fc, Random } from "effect"
import { Collective, type JournalEntry, launch, Monitor } from "effect-regroup"
import * as MemoryJournal from "../../src/layers/journal/MemoryJournal.js"
import { foldRows } from "../../src/layers/watchdog/rules/progressRows.js"
import { aboveTheOthers, LatenessLedger } from "../../src/layers/watchdog/rules/stragglers/lateness.js"
import { runVirtually } from "../../src/programs/testing/virtualTime.js"
import type { ProgressRow } from "../../src/services/Journal.js"

/** The entries of a job in virtual time, each of whose steps is `work` and then a barrier. */
const entriesOf = (
  worldSize: number,
  steps: number,
  work: (rank: number, step: number) => Effect.Effect<unknown, never, Monitor>
) =>
  Effect.gen(function* () {
    const entries: Array<JournalEntry> = []
    const worker = Effect.gen(function* () {
      const group = yield* Collective
      for (let step = 1; step <= steps; step++) yield* Effect.zipRight(work(group.rank, step), group.barrier)
    })
    const journal = MemoryJournal.layer({ write: (entry) => Effect.sync(() => void entries.push(entry)) })
    const { exit } = yield* runVirtually(Effect.provide(launch(worker, { worldSize }), journal), 1)
    expect(exit && Exit.isSuccess(exit)).toBe(true)
    return entries
  })

const warnings = (entries: Array<JournalEntry>) =>
  entries.flatMap((e) => (e._tag === "Notice" && e.topic === "straggler" ? [e] : []))
const findings = (entries: Array<JournalEntry>) =>
  entries.flatMap((e) => (e._tag === "Stragglers" ? [e.stragglers] : []))

describe("stragglers", () => {
  it.live("names a slow rank once, says by how much, and clears it when it recovers", () =>
    Effect.gen(function* () {
      const entries = yield* entriesOf(4, 600, (rank, step) => Effect.sleep(rank === 2 && step <= 40 ? 200 : 100))
      expect(warnings(entries)).toMatchObject([{ ranks: [2], message: expect.stringContaining("50% of their time") }])
      expect(findings(entries)[0]).toEqual([{ rank: 2, share: 0.5 }])
      expect(findings(entries).at(-1)).toEqual([])
    })
  )

  it.live("names both of two slow ranks, and one of a pair", () =>
    Effect.gen(function* () {
      const two = yield* entriesOf(6, 30, (rank) => Effect.sleep(rank >= 4 ? 400 : 100))
      expect(warnings(two).flatMap(({ ranks }) => ranks)).toEqual([4, 5])
      const pair = yield* entriesOf(2, 30, (rank) => Effect.sleep(rank === 0 ? 400 : 100))
      expect(findings(pair)).toEqual([[{ rank: 0, share: 0.75 }]])
    })
  )

  it.live("names none for noise, for one long pause, or for declared sections", () =>
    Effect.gen(function* () {
      const save = Effect.flatMap(Monitor, (monitor) => monitor.section("save")(Effect.sleep(900)))
      for (const work of [
        () => Effect.flatMap(Random.nextRange(50, 600), Effect.sleep),
        (rank: number, step: number) => Effect.sleep(rank === 0 && step === 50 ? 50_000 : 100),
        (rank: number) => (rank === 0 ? save : Effect.sleep(100))
      ]) {
        expect(findings(yield* entriesOf(3, 200, work))).toEqual([])
      }
    })
  )

  it("names none in a night of very noisy steps", () => {
    const ledger = new LatenessLedger()
    const named = fc
      .sample(fc.array(fc.noBias(fc.integer({ min: 500, max: 1500 })), { minLength: 8, maxLength: 8 }), {
        seed: 4,
        numRuns: 30_000
      })
      .flatMap((times) => {
        for (const [rank, late] of aboveTheOthers(times).entries()) ledger.add(rank, late, Math.max(...times))
        return ledger.stragglers
      })
    expect(named).toEqual([])
  })
})

describe("progress", () => {
  it.live("is recorded every few seconds while ranks move, not while they sleep, and before the verdict", () =>
    Effect.gen(function* () {
      const entries = yield* entriesOf(3, 101, (_, step) => Effect.sleep(step === 101 ? "1 day" : 100))
      const snapshots = entries.filter((entry) => entry._tag === "Progress")
      expect(snapshots.length).toBeGreaterThanOrEqual(5)
      expect(snapshots.length).toBeLessThanOrEqual(7)
      expect(snapshots.at(-1)?.ranks).toMatchObject([
        { first: 0, last: 2, collective: 101, operation: "barrier", state: "finished" }
      ])
    })
  )

  it("folds any ranks into few rows that cover each once, and keeps the one furthest behind apart", () => {
    fc.assert(
      fc.property(
        fc.array(fc.integer({ min: 10, max: 14 }), { minLength: 1000, maxLength: 1000 }),
        fc.nat(999),
        (counts, slow) => {
          const rows = counts.map(
            (count, rank): ProgressRow => ({
              first: rank,
              last: rank,
              state: "running",
              collective: rank === slow ? 3 : count,
              age: 0
            })
          )
          const folded = foldRows(rows, 64)
          expect(folded.length).toBeLessThanOrEqual(64)
          expect(folded.map(({ first }) => first)).toEqual([0, ...folded.slice(0, -1).map(({ last }) => last + 1)])
          expect(folded.at(-1)?.last).toBe(999)
          expect(folded).toContainEqual(rows[slow])
        }
      ),
      { seed: 2, numRuns: 20 }
    )
  })
})
