import { describe, expect, it } from "@effect/vitest"
import { Clock, Duration, Effect, Fiber, Logger, Schema, TestClock } from "effect"
import { Collective, DeviceStream, type LaunchOptions, launch } from "effect-regroup"
import { Faults } from "effect-regroup/testing"

const worker = Effect.gen(function* () {
  const group = yield* Collective
  yield* group.barrier
  yield* Effect.sleep("1 second")
  yield* (yield* DeviceStream).synchronize
  return yield* group.broadcast(Schema.Number, group.attempt)
})

/** How the job ends within a day, and when. */
const run = (options: LaunchOptions, ...faults: ReadonlyArray<Faults.Fault>) =>
  Effect.gen(function* () {
    const job = yield* launch(worker, { worldSize: 3, ...options }).pipe(
      Effect.merge,
      Effect.zip(Clock.currentTimeMillis),
      Effect.provide([Faults.layer(...faults), Logger.remove(Logger.defaultLogger)]),
      Effect.fork
    )
    yield* TestClock.adjust("1 day")
    const [ending, at] = yield* Fiber.join(job)
    return { ending, seconds: at / 1000 }
  })

describe("scripted faults", () => {
  it.effect("a crash strikes on time, and only in its attempt", () =>
    Effect.map(run({ restart: 1 }, Faults.crash({ rank: 1, after: "500 millis" })), (result) =>
      expect(result).toEqual({ ending: [1, 1, 1], seconds: 1.5 })
    )
  )

  it.effect("a fault of every attempt uses up the budget", () =>
    Effect.map(run({ restart: 2 }, Faults.crash({ rank: 2, attempt: "every", beforeCollective: 2 })), (result) =>
      expect(result).toMatchObject({ ending: { _tag: "WorkerExitedError", ranks: [2], signal: "SIGKILL" }, seconds: 3 })
    )
  )

  it.effect("a failure carries its value", () =>
    Effect.map(run({}, Faults.fail({ rank: 0 }, { code: 7 })), ({ ending }) =>
      expect(ending).toMatchObject({ _tag: "UserExceptionWithTraceback", ranks: [0], error: { code: 7 } })
    )
  )

  it.effect("a hang meets an hour's collective timeout, and passes health checks meanwhile", () =>
    Effect.map(
      run(
        { collectiveTimeout: "1 hour", healthCheckTimeout: "30 minutes" },
        Faults.hang({ rank: 0, beforeCollective: 2 })
      ),
      (result) =>
        expect(result).toMatchObject({
          ending: { _tag: "BroadcastCollectiveTimeoutError", missingRanks: [0], timeout: Duration.hours(1) },
          seconds: 3601
        })
    )
  )

  it.effect("a freeze fails the health check", () =>
    Effect.map(run({ healthCheckTimeout: "10 minutes" }, Faults.freeze({ rank: 1 })), (result) =>
      expect(result).toMatchObject({ ending: { _tag: "WorkerHealthCheckTimeoutError", ranks: [1] }, seconds: 600 })
    )
  )

  it.effect("a slow start meets the startup timeout", () =>
    Effect.map(run({}, Faults.slowStart({ rank: 2 }, "1 hour")), (result) =>
      expect(result).toMatchObject({
        ending: { _tag: "WorkerGroupStartupTimeoutError", ranks: [2], numWorkers: 3 },
        seconds: 900
      })
    )
  )

  it.effect("a stuck stream meets its own deadline", () =>
    Effect.map(run({}, Faults.stuckStream({ rank: 1 })), ({ ending }) =>
      expect(ending).toMatchObject({ _tag: "StreamSyncTimeoutError", ranks: [1], timeout: Duration.seconds(30) })
    )
  )

  it.effect("faults in teardown delay the end, and do not replace the cause", () =>
    Effect.map(
      run(
        {},
        Faults.crash({ rank: 0, after: 500 }),
        Faults.fail({ rank: 1, inTeardown: true }),
        Faults.slowStop({ rank: 2 }, "10 seconds")
      ),
      (result) => expect(result).toMatchObject({ ending: { _tag: "WorkerExitedError", ranks: [0] }, seconds: 10.5 })
    )
  )
})
