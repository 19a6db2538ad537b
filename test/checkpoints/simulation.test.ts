import { expect, it } from "@effect/vitest"
import { Effect } from "effect"
import { simulateCheckpoints } from "../simulation/checkpoints/simulate.js"

it.live("simulated kills, full disks and damage lose no commit and return no torn one", () =>
  Effect.gen(function* () {
    const runs = yield* Effect.forEach(Array(40).keys(), simulateCheckpoints)
    expect(runs.flatMap(({ violations }, seed) => violations.map((text) => `seed ${seed}: ${text}`))).toEqual([])
    const all = runs.flatMap(({ transcript }) => transcript).join("\n")
    for (const sign of ["CheckpointSkipped", "ENOSPC", "SIGKILL", "Interrupted"]) expect(all).toContain(sign)
    expect(yield* simulateCheckpoints(7)).toEqual(runs[7])
  })
)
