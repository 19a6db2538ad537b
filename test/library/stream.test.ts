import { describe, expect, it } from "@effect/vitest"
import { Deferred, Duration, Effect, Fiber, Option, TestClock } from "effect"
import { Collective, CustomDeviceStream, DeviceStream, launch, ThreadDeviceStream } from "effect-regroup"
import { Faults } from "effect-regroup/testing"

/** What an effect has come to after this long, if anything. */
const after = <A, E, R>(time: Duration.DurationInput, effect: Effect.Effect<A, E, R>) =>
  Effect.gen(function* () {
    const fiber = yield* Effect.fork(Effect.merge(effect))
    yield* TestClock.adjust(time)
    return Option.match(yield* Fiber.poll(fiber), { onNone: () => "still waiting", onSome: (exit) => exit.value })
  })

const timeout = (seconds: number) => ({ _tag: "StreamSyncTimeoutError", timeout: Duration.seconds(seconds) })

describe("synchronize", () => {
  it.scoped("gives up after 30 s and a bounded wait, then allows 4 times longer until a success", () =>
    Effect.gen(function* () {
      let stuck = true
      const stream = yield* CustomDeviceStream.make({
        synchronize: Effect.suspend(() => (stuck ? Effect.never : Effect.void))
      })
      expect(yield* after("35 seconds", stream.synchronize)).toMatchObject(timeout(30))
      expect(yield* after("125 seconds", stream.synchronize)).toMatchObject(timeout(120))
      expect(yield* stream.deadline).toEqual(Duration.seconds(480))
      stuck = false
      yield* stream.synchronize
      expect(yield* stream.deadline).toEqual(Duration.seconds(30))
    })
  )

  it.scoped("fails even when the abort frees the device, and does not wait out the bound", () =>
    Effect.gen(function* () {
      const freed = yield* Deferred.make<void>()
      const stream = yield* CustomDeviceStream.make({ synchronize: freed, abort: Deferred.succeed(freed, undefined) })
      expect(yield* after("30 seconds", stream.synchronize)).toMatchObject(timeout(30))
    })
  )

  it.scoped("is not held by an abort that hangs", () =>
    Effect.gen(function* () {
      const abort = Effect.uninterruptible(Effect.sleep("1 hour"))
      const stream = yield* CustomDeviceStream.make({ synchronize: Effect.never, abort })
      expect(yield* after("35 seconds", stream.synchronize)).toMatchObject(timeout(30))
    })
  )

  it.scoped("never answers a call with an earlier call's late result", () =>
    Effect.gen(function* () {
      const calls = [
        Effect.uninterruptible(Effect.sleep("50 seconds")),
        Effect.delay(Effect.fail("the second"), "10 seconds")
      ]
      const stream = yield* CustomDeviceStream.make({ synchronize: Effect.suspend(() => calls.shift()) })
      expect(yield* after("35 seconds", stream.synchronize)).toMatchObject(timeout(30))
      const second = yield* Effect.fork(Effect.flip(stream.synchronize))
      // The first call returns at 50 s, and only then may the second have the device.
      yield* TestClock.adjust("24 seconds")
      expect(yield* Fiber.poll(second)).toEqual(Option.none())
      yield* TestClock.adjust("1 second")
      expect(yield* Fiber.join(second)).toMatchObject({ _tag: "StreamSyncFailedError", cause: "the second" })
    })
  )

  it.scoped("takes one caller at a time, each with a whole deadline", () =>
    Effect.gen(function* () {
      const stream = yield* CustomDeviceStream.make({ synchronize: Effect.sleep("20 seconds") })
      const timed = Effect.zipRight(stream.synchronize, TestClock.currentTimeMillis)
      expect(yield* after("1 minute", Effect.all([timed, timed], { concurrency: 2 }))).toEqual([20_000, 40_000])
    })
  )

  it.scoped.each([{ timeout: 0 }, { recovery: false }])("is a direct call with %j", (options) =>
    Effect.gen(function* () {
      const stream = yield* CustomDeviceStream.make({ synchronize: Effect.sleep("1 day") }, options)
      expect(yield* after("1 day", stream.synchronize)).toBeUndefined()
    })
  )

  it.scoped("releases its caller when the stream is closed, and refuses more", () =>
    Effect.gen(function* () {
      const stream = yield* CustomDeviceStream.make({ synchronize: Effect.never })
      const closed = { _tag: "StreamSyncFailedError", cause: "the stream is closed" }
      yield* Effect.fork(Effect.delay(stream.close, 1))
      expect(yield* after(1, stream.synchronize)).toMatchObject(closed)
      expect(yield* Effect.flip(stream.synchronize)).toMatchObject(closed)
      expect(yield* Effect.flip(stream.enqueue(() => 1))).toMatchObject(closed)
    })
  )

  it.effect("aborts the collective, and stays the cause even if the worker carries on", () =>
    Effect.gen(function* () {
      let marked = false
      const worker = Effect.gen(function* () {
        const group = yield* Collective
        if (group.rank === 1) {
          yield* Effect.ignore((yield* CustomDeviceStream.make({ synchronize: Effect.never })).synchronize)
          marked = yield* group.needsReinit
        }
        yield* group.barrier
      })
      expect(yield* after("35 seconds", launch(worker, { worldSize: 2 }))).toMatchObject({ ...timeout(30), ranks: [1] })
      expect(marked).toBe(true)
    })
  )
})

describe.each([
  ["a worker thread", ThreadDeviceStream.make()],
  ["an adapted device", CustomDeviceStream.make({ synchronize: Effect.void })]
])("work on %s", (_, make) => {
  it.scoped("runs in order, and a failure shows once, at the next synchronize", () =>
    Effect.gen(function* () {
      const stream = yield* make
      const cell = new Int32Array(new SharedArrayBuffer(4))
      const append = async (cell: Int32Array, digit: number, millis: number) => {
        await new Promise((resolve) => setTimeout(resolve, millis))
        cell[0] = 10 * cell[0] + digit
        return cell[0]
      }
      yield* stream.enqueue(append, cell, 1, 30)
      const second = yield* stream.enqueue(append, cell, 2, 0)
      expect(yield* second.result).toBe(12)

      yield* stream.enqueue(() => JSON.parse("{"))
      expect((yield* Effect.flip(stream.synchronize)).cause).toContain("SyntaxError")
      yield* stream.synchronize
    })
  )
})

describe("the default stream under TestClock", () => {
  const worker = Effect.gen(function* () {
    const stream = yield* DeviceStream
    let value = 21
    for (const factor of [4, 0.5]) {
      value = yield* (yield* stream.enqueue((x: number, by: number) => x * by, value, factor)).result
      yield* Effect.sleep("1 minute")
    }
    return [value, yield* TestClock.currentTimeMillis]
  })

  it.effect("runs kernels in no time, however far the clock is adjusted", () =>
    Effect.gen(function* () {
      expect(yield* after("1 day", launch(worker, { worldSize: 2 }))).toEqual(Array(2).fill([42, 120_000]))
    })
  )

  it.effect("still times out when it is stuck", () =>
    Effect.gen(function* () {
      const job = Effect.provide(launch(worker, { worldSize: 2 }), Faults.layer(Faults.stuckStream({ rank: 1 })))
      expect(yield* after("35 seconds", job)).toMatchObject({ ...timeout(30), ranks: [1] })
    })
  )
})

describe("the worker thread", () => {
  it.scopedLive("does not hold the event loop under a real clock", () =>
    Effect.gen(function* () {
      const stream = yield* ThreadDeviceStream.make()
      const cell = new Int32Array(new SharedArrayBuffer(4))
      const waiting = yield* stream.enqueue((cell: Int32Array) => Atomics.wait(cell, 0, 0, 1500), cell)
      setImmediate(() => Atomics.store(cell, 0, 1) && Atomics.notify(cell, 0))
      expect(yield* waiting.result).not.toBe("timed-out")
    })
  )

  it.scoped("is replaced when a call blocks it for ever", () =>
    Effect.gen(function* () {
      const stream = yield* ThreadDeviceStream.make()
      const spinning = yield* stream.enqueue(() => {
        for (;;);
      })
      expect(yield* after("35 seconds", stream.synchronize)).toMatchObject(timeout(30))
      expect((yield* Effect.flip(spinning.result)).cause).toContain("dropped after a timeout")
      expect(yield* (yield* stream.enqueue(() => "fresh")).result).toBe("fresh")
    })
  )

  it.scoped("explains a closure, an argument that cannot be copied, and its own exit", () =>
    Effect.gen(function* () {
      const stream = yield* ThreadDeviceStream.make()
      const why = (kernel: (...args: Array<unknown>) => unknown, ...args: Array<unknown>) =>
        Effect.zipRight(stream.enqueue(kernel, ...args), Effect.flip(stream.synchronize)).pipe(
          Effect.map(({ cause }) => cause)
        )
      expect(yield* why(() => stream)).toContain("cannot use variables from around it")
      expect(yield* why((x) => x, why)).toContain("could not be cloned")
      expect(yield* why(() => process.exit(3))).toContain("exited with code 3")
    })
  )
})
