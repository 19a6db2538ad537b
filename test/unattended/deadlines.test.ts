import { expect, it } from "@effect/vitest"
import { Effect } from "effect"
import { Collective, launch, Monitor } from "effect-regroup"
import { runVirtually } from "../../src/programs/testing/virtualTime.js"
import { type Phase, simulateDeadlines, watchUneven } from "../simulation/deadlines.js"

const steps: Phase = { seconds: 20, step: 1 }
const pause = (seconds: number, sign: "cpu" | "none", late = [1]): Phase => ({ seconds, late, sign })
const hang = pause(20_000, "none")

it.effect.each([{ late: [1] }, { late: [0, 1, 2] }])("ends a hang of ranks $late within 3 minutes", ({ late }) =>
  Effect.gen(function* () {
    const { ends, said } = yield* watchUneven([steps, pause(1000, "none", late)])
    expect(ends).toMatchObject([
      { outcome: { error: { ranks: late }, notes: [expect.stringMatching(/auto: the stack.* stood still/)] } }
    ])
    expect(ends[0]?.waited).toBeLessThan(180)
    expect(said).toEqual([expect.stringMatching(/2.3 min \(the least\) if it stands still, and 30 min/)])
  })
)

it.effect("gives half an hour to a rank that works, and to any before the job is steady", () =>
  Effect.gen(function* () {
    for (const [phases, why] of [
      [[steps, pause(3000, "cpu")], /rank 1 kept working/],
      [[hang], /not yet run steadily/]
    ] as const) {
      const { ends } = yield* watchUneven(phases)
      expect(ends).toMatchObject([{ outcome: { error: { ranks: [1] }, notes: [expect.stringMatching(why)] } }])
      expect(ends.map(({ waited }) => Math.round(waited / 60))).toEqual([30])
    }
  })
)

it.effect("learns from waits that ended well, and keeps that across a restart", () =>
  Effect.gen(function* () {
    const { ends, said } = yield* watchUneven(
      [steps, pause(130, "none"), steps, pause(300, "cpu"), steps],
      [pause(200, "none"), steps, pause(2000, "cpu"), steps]
    )
    expect(ends.map(({ outcome }) => outcome._tag)).toEqual(["Succeeded", "Succeeded"])
    expect(said.at(-1)).toMatch(/6.2 min \(2 times its longest of 3.1 min\).*10 times its longest of 33 min/)
  })
)

it.effect("doubles after it has fired, so that a long quiet phase gets through in the end", () =>
  Effect.gen(function* () {
    const quiet = [steps, pause(250, "none"), steps]
    const { ends } = yield* watchUneven(quiet, quiet)
    expect(ends.map(({ outcome }) => outcome._tag)).toEqual(["Failed", "Succeeded"])
  })
)

it.effect("is short again once the job is past a real hang", () =>
  Effect.gen(function* () {
    const { ends } = yield* watchUneven([steps, hang], [steps, hang], [{ seconds: 450, step: 1 }, hang])
    expect(ends.map(({ waited }) => Math.ceil(waited / 60))).toEqual([3, 5, 3])
  })
)

it.effect("gives no false alarm on uneven jobs, and still ends their hangs", () =>
  Effect.gen(function* () {
    for (let seed = 0; seed < 4; seed++) expect([seed, ...(yield* simulateDeadlines(seed)).violations]).toEqual([seed])
  })
)

it.effect("ends the hang of a fiber rank", () =>
  Effect.gen(function* () {
    const worker = Effect.gen(function* () {
      const [group, monitor] = yield* Effect.all([Collective, Monitor])
      for (let step = 0; step < 30; step++) {
        yield* step === 25 && group.rank === 1 ? Effect.never : Effect.sleep(1000)
        yield* Effect.zipRight(group.barrier, monitor.report({}, { step }))
      }
    })
    const job = Effect.flip(launch(worker, { worldSize: 2, collectiveTimeout: "auto" }))
    const { exit } = yield* runVirtually(job, 1, "200 seconds")
    expect(exit).toMatchObject({ value: { _tag: "CollectiveTimeoutError", ranks: [1] } })
  })
)
