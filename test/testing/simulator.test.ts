import { describe, expect, it } from "@effect/vitest"
import { Effect } from "effect"
import { simulate } from "effect-regroup/testing"
import { runVirtually } from "../../src/programs/testing/virtualTime.js"

describe("the simulator", () => {
  it.live("finds no breach in 400 seeds, which between them reach every kind of ending", () =>
    Effect.gen(function* () {
      const breaches: Array<string> = []
      const words = new Set<string>()
      for (let seed = 0; seed < 400; seed++) {
        const { transcript, violations } = yield* simulate(seed)
        breaches.push(...violations.map((violation) => `seed ${seed}: ${violation}`))
        for (const word of transcript.join("\n").match(/\w+/g) ?? []) words.add(word)
        // Lets the test runner's own messages through.
        if (seed % 50 === 0) yield* Effect.sleep(1)
      }
      expect(breaches).toEqual([])
      const endings = [
        "Succeeded",
        "Interrupted",
        "WorkerExitedError",
        "UserExceptionWithTraceback",
        "CollectiveTimeoutError",
        "CollectiveUsageError",
        "CollectiveMismatchError",
        "BroadcastCollectiveTimeoutError",
        "StreamSyncTimeoutError",
        "WorkerHealthCheckTimeoutError",
        "WorkerHealthCheckFailedError",
        "WorkerGroupStartupTimeoutError"
      ]
      expect(endings.filter((ending) => !words.has(ending))).toEqual([])
    })
  )

  it.effect("replays a seed exactly", () =>
    Effect.gen(function* () {
      const seeds = [3, 7, 1110, 2647]
      const first = yield* Effect.forEach(seeds, simulate)
      expect(yield* Effect.forEach(seeds.toReversed(), simulate)).toEqual(first.toReversed())
      expect(new Set(first.map(({ transcript }) => transcript.join())).size).toBe(seeds.length)
    })
  )
})

describe("virtual time", () => {
  it.effect("notices a stall", () =>
    Effect.map(runVirtually(Effect.never, 0), ({ exit }) => expect(exit).toBeUndefined())
  )

  it.effect("notices a fiber and a timer that were left behind", () =>
    Effect.map(runVirtually(Effect.zipRight(Effect.forkDaemon(Effect.sleep("1 hour")), Effect.sleep(5)), 0), (run) =>
      expect(run).toMatchObject({ leftFibers: 1, leftTimers: 1 })
    )
  )
})
