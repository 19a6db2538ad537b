import { expect, it } from "@effect/vitest"
import { Effect } from "effect"
import { simulateSnapshots } from "../simulation/snapshots.js"

it.live("simulated nodes resume whole and at one step, through drawn faults and a slow disk", () =>
  Effect.gen(function* () {
    // A run never yields to the event loop, and the test runner needs it.
    const runs = yield* Effect.forEach(Array(25).keys(), (seed) => Effect.delay(simulateSnapshots(seed), 1))
    expect(runs.flatMap(({ violations }, seed) => violations.map((text) => `seed ${seed}: ${text}`))).toEqual([])
    const all = runs.flatMap(({ transcript }) => transcript).join("\n")
    for (const sign of ["SnapshotResumed", "CheckpointCommitted", "NodeLostError", "Resized"])
      expect(all.includes(sign), sign).toBe(true)
  })
)
