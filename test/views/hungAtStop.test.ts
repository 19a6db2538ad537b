import { expect, it } from "@effect/vitest"
import { Effect, Stream } from "effect"
import { Collective, type JournalEntry, launch, Monitor } from "effect-regroup"
import * as MemoryJournal from "../../src/layers/journal/MemoryJournal.js"
import { runVirtually } from "../../src/programs/testing/virtualTime.js"
import { Shutdown } from "../../src/services/Shutdown.js"

type Work = (rank: number, step: number) => Effect.Effect<unknown, never, Monitor>

/** What the verdict says of a hang, for a job that is stopped after an hour. Each step takes 10 s and its `work`. */
const hangOf = Effect.fnUntraced(function* (work: Work) {
  const entries: Array<JournalEntry> = []
  const worker = Effect.gen(function* () {
    const [group, monitor] = yield* Effect.all([Collective, Monitor])
    for (let step = 1; ; step++) {
      yield* Effect.zipRight(Effect.sleep("10 seconds"), work(group.rank, step))
      yield* Effect.zipRight(group.barrier, monitor.report({}, { step }))
    }
  })
  const requested = yield* Effect.cached(Effect.as(Effect.sleep("1 hour"), "SIGTERM"))
  yield* launch(worker, { worldSize: 2 }).pipe(
    Effect.provide(MemoryJournal.layer({ write: (entry) => Effect.sync(() => void entries.push(entry)) })),
    Effect.provideService(Shutdown, { requested, hurried: Effect.never, forwarded: Stream.empty }),
    (job) => runVirtually(job, 1)
  )
  const outcome = entries.find((entry) => entry._tag === "AttemptDecided")?.verdict.outcome
  return outcome?._tag === "Interrupted" ? outcome.hang : expect.fail(`the job ended as ${outcome?._tag}`)
})

const at =
  (due: number, pause: Effect.Effect<unknown, never, Monitor>, only?: number): Work =>
  (rank, step) =>
    step === due && rank === (only ?? rank) ? pause : Effect.void

it.live("a stopped job was hung if a rank is still late, or if all have long stood still", () =>
  Effect.gen(function* () {
    expect(yield* hangOf(at(31, Effect.never, 1))).toMatch(/^rank 1 has not reached barrier #31/)
    expect(yield* hangOf(at(31, Effect.never))).toBe("no rank has reported or entered a collective for 55 min")
  })
)

it.live("it was not if the late rank came, the pause is a usual or a declared one, or it had hardly begun", () =>
  Effect.gen(function* () {
    const evaluate = Effect.flatMap(Monitor, (monitor) => monitor.section("evaluate")(Effect.never))
    const works: Array<Work> = [
      at(31, Effect.sleep("10 minutes"), 1),
      (_, step) => (step % 20 === 0 ? Effect.sleep("30 minutes") : Effect.void),
      at(31, evaluate),
      at(2, Effect.never)
    ]
    expect(yield* Effect.forEach(works, hangOf)).toEqual(works.map(() => undefined))
  })
)
