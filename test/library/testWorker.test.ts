import { describe, expect, it } from "@effect/vitest"
import { Cause, Effect, Fiber, Option, Schema, TestClock } from "effect"
import { Checkpoints, Collective, DeviceStream, launch, Monitor, Recovery } from "effect-regroup"
import { TestWorker } from "effect-regroup/testing"
import { Halve, serve, Work } from "../pool/requests.js"

const calls = Effect.gen(function* () {
  const group = yield* Collective
  const own = 10 * (group.rank + 1)
  const pair = yield* group.subgroup(`pair ${group.rank >> 1}`, [group.rank, group.rank ^ 1])
  yield* group.barrier
  const results = [
    yield* group.broadcast(Schema.Number, own),
    yield* group.allGather(Schema.Number, own),
    yield* group.allReduce(own, "mean"),
    yield* pair.allReduce(Int16Array.of(own, 1), "max"),
    (yield* Effect.flip(group.broadcast(Schema.Number, 1, { root: 9 })))._tag,
    (yield* Effect.flip(group.subgroup("other", [9])))._tag
  ]
  yield* group.barrier
  yield* pair.destroy
  return [...results, (yield* Effect.flip(pair.barrier))._tag]
})

describe("TestWorker", () => {
  it.effect("gives a rank what a real job gives it, if its peers give the same", () =>
    Effect.gen(function* () {
      const peers = ({ own, rank }) => (own instanceof Int16Array ? Int16Array.of(10 * (rank + 1), 1) : 10 * (rank + 1))
      const alone = yield* Effect.provide(calls, TestWorker.layer({ rank: 2, worldSize: 4, peers }))
      expect(alone).toEqual((yield* launch(calls, { worldSize: 4 }))[2])
    })
  )

  it.effect("has the peers give what the rank gives, and says what to do when that is nothing", () =>
    Effect.gen(function* () {
      const group = yield* Collective
      expect(yield* group.allGather(Schema.Date, new Date(1))).toEqual(Array(3).fill(new Date(1)))
      expect(yield* (yield* Recovery).agree([3, 5])).toEqual(Option.some(5))
      expect((yield* Effect.flip(group.broadcast(Schema.Number, undefined))).message).toContain("peers of TestWorker")
    }).pipe(Effect.provide(TestWorker.layer({ rank: 2 })))
  )

  it.effect("notes what the worker tells, keeps its checkpoints, and asks it to stop", () =>
    Effect.gen(function* () {
      const [monitor, checkpoints, stream] = yield* Effect.all([Monitor, Checkpoints, DeviceStream])
      yield* monitor.healthCheck("disk", Effect.succeed(false))
      const loss = yield* (yield* stream.enqueue((x: number) => x / 2, 1)).result.pipe(monitor.section("step"))
      yield* monitor.report({ loss }, { step: 1 })
      yield* checkpoints.save({ step: 1 }, (folder) => folder.write("a/b", "weights"))
      expect(yield* Option.getOrThrow(yield* checkpoints.latest).readString("a/b")).toBe("weights")
      expect(yield* checkpoints.shouldStop).toBe(false)
      yield* TestWorker.stop
      expect(yield* checkpoints.shouldStop).toBe(true)
      yield* TestClock.adjust("1 second")
      const { failures, ...heard } = yield* TestWorker.heard
      expect(failures.map(({ _tag }) => _tag)).toEqual(["WorkerHealthCheckFailedError"])
      expect(heard).toMatchObject({ ready: false, reports: [{ step: 1, metrics: { loss: 0.5 } }], sections: ["step"] })
      expect(heard.checkpoints).toMatchObject([{ step: 1 }])
    }).pipe(Effect.provide(TestWorker.layer()))
  )

  it.effect("sends requests, and lets the worker drain", () =>
    Effect.gen(function* () {
      const worker = yield* Effect.fork(serve())
      expect(yield* TestWorker.call(new Halve({ n: 6n }))).toBe(3n)
      expect((yield* Effect.flip(TestWorker.call(new Halve({ n: 7n }))))._tag).toBe("Odd")
      yield* TestWorker.stop
      yield* Fiber.join(worker)
      expect((yield* Effect.flip(TestWorker.call(new Halve({ n: 6n })))).reason).toBe("Stopped")
    }).pipe(Effect.provide(TestWorker.layer({ rank: 3 })))
  )

  it.effect("fails a request with its handler's defect", () =>
    Effect.gen(function* () {
      yield* Effect.fork(serve())
      const error = yield* Effect.flip(TestWorker.call(new Work({ millis: 0, fault: "throw" })))
      expect(error.message).toContain("a poisoned request")
    }).pipe(Effect.provide(TestWorker.layer()))
  )

  it.effect("refuses a rank that is not in the world", () =>
    Effect.gen(function* () {
      const exit = yield* Effect.exit(Effect.provide(Effect.void, TestWorker.layer({ rank: 2, worldSize: 2 })))
      expect(Cause.pretty(exit.cause)).toContain("there is no rank 2 in a world of 2")
    })
  )
})
