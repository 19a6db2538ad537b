import { expect, it } from "@effect/vitest"
import { Effect } from "effect"
import { simulateCheckpoints } from "../simulation/checkpoints/simulate.js"

it.live(
  "simulated kills, damage, and full, slow, shared and vanishing disks lose no commit and return no torn one",
  () =>
    Effect.gen(function* () {
      const runs = yield* Effect.forEach(Array(60).keys(), simulateCheckpoints)
      expect(runs.flatMap(({ violations }, seed) => violations.map((text) => `seed ${seed}: ${text}`))).toEqual([])
      const all = runs.flatMap(({ transcript }) => transcript).join("\n")
      const signs = ["CheckpointSkipped", "ENOSPC", "SIGKILL", "Interrupted"]
      for (const sign of [...signs, "EROFS", "another job is saving", "moved or deleted", "it is empty", "is NaN"])
        expect(all).toContain(sign)
      expect(yield* simulateCheckpoints(7)).toEqual(runs[7])
    })
)
