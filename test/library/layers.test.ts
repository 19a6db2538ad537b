import { describe, expect, it } from "@effect/vitest"
import { Context, Effect, Layer, Logger, Option, Stream } from "effect"
import {
  Collective,
  CustomDeviceStream,
  DeviceStream,
  Devices,
  FiberWorkerGroup,
  Journal,
  launch,
  Monitor,
  Recovery,
  WorkerGroup,
  WorkerHealthCheckFailedError
} from "effect-regroup"

const worldSize = Effect.map(Collective, (group) => group.worldSize)

describe("devices", () => {
  const place = Effect.succeed({ workers: [{}, {}, {}] })

  it.effect("decide how many ranks there are", () =>
    Effect.gen(function* () {
      const devices = Layer.succeed(Devices, { place, check: Effect.void })
      expect(yield* launch(worldSize, { devices })).toEqual([3, 3, 3])
    })
  )

  it.effect("that are provided, and not given, are warned of", () =>
    Effect.gen(function* () {
      const warnings = []
      const logger = Logger.replace(
        Logger.defaultLogger,
        Logger.make(({ message }) => warnings.push(...message))
      )
      const devices = Layer.succeed(Devices, { place, check: Effect.void })
      expect(yield* Effect.provide(launch(launch(worldSize)), [devices, logger])).toEqual([[1]])
      expect(warnings).toEqual([expect.stringContaining("give the layer as the option devices")])
    })
  )

  it.effect("may wrap the default, and a failed check spends a restart", () =>
    Effect.gen(function* () {
      let checks = 0
      const error = new WorkerHealthCheckFailedError({ ranks: [], host: "h", check: "gpu", failure: "ECC" })
      const check = Effect.suspend(() => (checks++ % 2 === 0 ? Effect.fail(error) : Effect.void))
      const devices = Layer.effect(
        Devices,
        Effect.map(Devices, (base) => ({ ...base, check }))
      )
      expect(yield* launch(worldSize, { worldSize: 2, devices, restart: 1 })).toEqual([2, 2])
      expect((yield* Effect.flip(launch(worldSize, { devices }))).message).toBe(error.message)
    })
  )
})

describe("workerGroup", () => {
  it.effect("replaces the default", () =>
    Effect.gen(function* () {
      const workerGroup = FiberWorkerGroup.layer(Effect.succeed("replaced"))
      expect(yield* launch(Effect.succeed("default"), { workerGroup })).toEqual(["replaced"])
    })
  )

  it.effect("may wrap the default, and record into the job's journal", () =>
    Effect.gen(function* () {
      const workerGroup = Layer.effect(
        WorkerGroup,
        Effect.map(Effect.all([WorkerGroup, Journal]), ([base, { record }]) => ({
          start: (attempt, placement) =>
            Effect.zipRight(
              record({ _tag: "Notice", level: "info", topic: "own", message: `${attempt.ranks}` }),
              base.start(attempt, placement)
            )
        }))
      )
      const seen = []
      const observe = Stream.runForEach((entry) => Effect.sync(() => seen.push(entry)))
      expect(yield* launch(worldSize, { worldSize: 2, workerGroup, observe })).toEqual([2, 2])
      expect(seen).toContainEqual(expect.objectContaining({ topic: "own", message: "0,1" }))
    })
  )

  it.effect("fails launch with its own error", () =>
    Effect.gen(function* () {
      expect(yield* Effect.flip(launch(worldSize, { workerGroup: Layer.fail("no cluster") }))).toBe("no cluster")
    })
  )
})

describe("workerLayer", () => {
  it.effect("replaces Collective, for Recovery.agree too", () =>
    Effect.gen(function* () {
      const workerLayer = Layer.effect(
        Collective,
        Effect.map(Collective, (group) => ({ ...group, allGather: (_, own) => Effect.succeed([own, [1, 2]]) }))
      )
      const worker = Effect.flatMap(Recovery, ({ agree }) => agree([2, 3]))
      expect(yield* launch(worker, { workerLayer })).toEqual([Option.some(2)])
    })
  )

  it.effect("wraps Monitor", () =>
    Effect.gen(function* () {
      const workerLayer = Layer.effect(
        Monitor,
        Effect.map(Monitor, (base) => ({ ...base, report: (metrics) => base.report({ ...metrics, added: 1 }) }))
      )
      const seen = []
      const observe = Stream.runForEach((entry) => Effect.sync(() => seen.push(entry.metrics)))
      yield* launch(
        Effect.flatMap(Monitor, ({ report }) => report({ loss: 2 })),
        { workerLayer, observe }
      )
      expect(seen.filter(Boolean)).toEqual([{ loss: 2, added: 1 }])
    })
  )

  it.effect("replaces DeviceStream", () =>
    Effect.gen(function* () {
      const workerLayer = CustomDeviceStream.layer({ synchronize: Effect.fail("the device is lost") })
      const job = launch(
        Effect.flatMap(DeviceStream, ({ synchronize }) => synchronize),
        { workerLayer }
      )
      expect(yield* Effect.flip(job)).toMatchObject({ _tag: "StreamSyncFailedError", cause: "the device is lost" })
    })
  )

  it.effect("is built in each attempt, and outlasts the worker's finalizers", () =>
    Effect.gen(function* () {
      class Log extends Context.Tag("Log")<Log, (text: string) => Effect.Effect<void>>() {}
      const lines = []
      const workerLayer = Layer.scoped(
        Log,
        Effect.flatMap(Collective, ({ attempt }) =>
          Effect.acquireRelease(
            Effect.succeed((text: string) => Effect.sync(() => void lines.push(`${text} ${attempt}`))),
            (log) => log("closed")
          )
        )
      )
      const worker = Effect.flatMap(Log, (log) =>
        Effect.zipRight(
          Effect.addFinalizer(() => log("finalized")),
          Effect.fail("no")
        )
      )
      yield* Effect.ignore(launch(worker, { workerLayer, restart: 1 }))
      expect(lines).toEqual(["finalized 0", "closed 0", "finalized 1", "closed 1"])
    })
  )

  it.effect("fails as the worker would", () =>
    Effect.gen(function* () {
      const error = yield* Effect.flip(launch(Effect.void, { workerLayer: Layer.fail("no model") }))
      expect(error).toMatchObject({ _tag: "UserExceptionWithTraceback", ranks: [0], error: "no model", expected: true })
    })
  )

  it.effect("is refused for processes", () =>
    Effect.gen(function* () {
      const error = yield* Effect.flip(launch({ command: "true" }, { workerLayer: Layer.empty }))
      expect(error.message).toContain("give it to runWorker")
    })
  )
})
