import { describe, expect, it } from "@effect/vitest"
import { Duration, Effect, Random, Schedule } from "effect"
import {
  InsufficientClusterResourcesError,
  type JobError,
  NodeLostError,
  Restart,
  WorkerGroupStartupFailedError
} from "effect-regroup"
import { makeDecide } from "../../src/programs/decide.js"
import type { ChargedFailure, Failed } from "../../src/services/Attempt.js"

const startup = new WorkerGroupStartupFailedError({ ranks: [], cause: "no" })
const lost = new NodeLostError({ ranks: [1], node: "b", reason: "gone" })

const failed = (error: JobError, retry: Failed["retry"] = "policy"): Failed => ({
  _tag: "Failed",
  error,
  retry,
  casualties: [],
  stacks: [],
  notes: []
})

/** The pause after each failure, in milliseconds; null where the job ends. Each attempt lasts as long as is given. */
const pauses = (
  schedule: Schedule.Schedule<unknown, JobError>,
  attempts: ReadonlyArray<readonly [number, JobError?]>
) =>
  Effect.gen(function* () {
    const decide = yield* makeDecide(schedule)
    const untold: Array<ChargedFailure> = []
    let at = 0
    return yield* Effect.forEach(attempts, ([lasts, error = startup]) =>
      Effect.gen(function* () {
        at += lasts
        const { restartAfter } = yield* decide(failed(error), untold.splice(0), at)
        untold.push({ error, at })
        const pause = restartAfter && Duration.toMillis(restartAfter)
        at += pause ?? 0
        return pause
      })
    )
  }).pipe(Effect.withRandom(Random.make(1)))

const quick = (count: number) => Array.from({ length: count }, () => [10] as const)

describe("restart schedules", () => {
  it.effect("a budget of N allows N restarts, and -1 any number", () =>
    Effect.gen(function* () {
      expect(yield* pauses(Restart.budget(2), quick(3))).toEqual([0, 0, null])
      expect(yield* pauses(Restart.budget(0), quick(1))).toEqual([null])
      expect(yield* pauses(Restart.budget(-1), quick(500))).not.toContain(null)
    })
  )

  it.effect("a window forgets old restarts", () =>
    Effect.map(pauses(Restart.window(2, "1 minute"), [[0], [40_000], [30_000], [40_000], [1000]]), (seen) =>
      expect(seen).toEqual([0, 0, 0, 0, null])
    )
  )

  it.effect("backoff starts at once, doubles with jitter up to its limit, and ends after a healthy attempt", () =>
    Effect.map(pauses(Restart.backoff(), [...quick(10), [5000], [10]]), (seen) => {
      const ceilings = [0, 100, 200, 400, 800, 1600, 3200, 5000, 5000, 5000, 0, 100]
      for (const [index, ceiling] of ceilings.entries()) {
        expect(seen[index]).toBeLessThanOrEqual(ceiling)
        expect(seen[index]).toBeGreaterThanOrEqual(0.6 * ceiling)
      }
      expect(new Set(seen.slice(7, 10)).size).toBe(3)
    })
  )

  it.effect("each tag spends its own budget", () =>
    Effect.map(
      pauses(Restart.byTag({ NodeLostError: Schedule.spaced(7) }, 1), [[1, lost], [1], [1, lost], [1, lost], [1]]),
      (seen) => expect(seen).toEqual([7, 0, 7, 7, null])
    )
  )

  it.effect("they compose", () =>
    Effect.map(pauses(Schedule.intersect(Restart.budget(2), Schedule.exponential(1000)), quick(3)), (seen) =>
      expect(seen).toEqual([1000, 2000, null])
    )
  )
})

describe("deciding", () => {
  it.effect("no schedule retries a hopeless or a fatal error, and none is asked about a free one", () =>
    Effect.gen(function* () {
      const [always, never] = [yield* makeDecide(Schedule.forever), yield* makeDecide(Schedule.stop)]
      const tooFew = new InsufficientClusterResourcesError({ ranks: [], needed: 2, available: 1 })
      expect((yield* always(failed(tooFew), [], 0)).restartAfter).toBeNull()
      expect((yield* always(failed(startup, "never"), [], 0)).restartAfter).toBeNull()
      expect((yield* never(failed(startup, "free"), [], 0)).restartAfter).toEqual(Duration.zero)
      expect((yield* never({ _tag: "Resized", reason: "a node joined" }, [], 0)).restartAfter).toEqual(Duration.zero)
    })
  )

  it.effect("a node that takes over counts the failures that others decided", () =>
    Effect.gen(function* () {
      const decide = yield* makeDecide(Restart.budget(2))
      expect((yield* decide(failed(lost), [{ error: lost, at: 1 }], 2)).restartAfter).not.toBeNull()
      expect((yield* decide(failed(lost), [{ error: lost, at: 2 }], 3)).restartAfter).toBeNull()
    })
  )

  it.effect("a schedule's effects run once for each failure", () =>
    Effect.gen(function* () {
      let taps = 0
      yield* pauses(
        Schedule.tapInput(Schedule.forever, () => Effect.sync(() => taps++)),
        quick(5)
      )
      expect(taps).toBe(5)
    })
  )
})
