import { describe, expect, it } from "@effect/vitest"
import {
  Cause,
  ConfigProvider,
  Context,
  Data,
  Deferred,
  Effect,
  Fiber,
  Logger,
  Schema,
  Stream,
  TestClock
} from "effect"
import { Collective, launch, MemoryJournal, Monitor } from "effect-regroup"

/** Forks, lets the time pass, and joins. */
const after = <A, E, R>(time: Parameters<typeof TestClock.adjust>[0], effect: Effect.Effect<A, E, R>) =>
  Effect.flatMap(Effect.fork(effect), (fiber) => Effect.zipRight(TestClock.adjust(time), Fiber.join(fiber)))

const withWarnings = <A, E, R>(effect: Effect.Effect<A, E, R>) => {
  const warnings: Array<string> = []
  const logger = Logger.make(({ message }) => void warnings.push(String(message)))
  return Effect.map(Effect.provide(effect, Logger.replace(Logger.defaultLogger, logger)), (value) => ({
    value,
    warnings
  }))
}

const configured = (values: Record<string, string>) => Effect.withConfigProvider(ConfigProvider.fromJson(values))

const onRank = <E, R>(rank: number, effect: Effect.Effect<unknown, E, R>) =>
  Effect.flatMap(Collective, (group) => (group.rank === rank ? effect : Effect.void))

const barrier = Effect.flatMap(Collective, (group) => group.barrier)

describe("launch", () => {
  it.effect("hands the worker its own requirements", () =>
    Effect.gen(function* () {
      class Scale extends Context.Tag("Scale")<Scale, number>() {}
      const worker = Effect.zipWith(Collective, Scale, ({ rank }, scale) => rank * scale)
      expect(yield* Effect.provideService(launch(worker, { worldSize: 3 }), Scale, 10)).toEqual([0, 10, 20])
    })
  )

  it.effect("restarts and fails with no time passing, and keeps the very value of the failure", () =>
    Effect.gen(function* () {
      const [boom, attempts] = [new Error("boom"), []]
      const fail = Effect.flatMap(Collective, ({ attempt }) => Effect.fail(attempts.push(attempt) && boom))
      const error = yield* Effect.flip(launch(Effect.zip(onRank(1, fail), barrier), { worldSize: 3, restart: 2 }))
      expect(error.error).toBe(boom)
      expect(attempts).toEqual([0, 1, 2])
    })
  )

  class Overflow extends Data.TaggedError("Overflow")<{ count: bigint }> {}
  it.effect.each([new Overflow({ count: 3n }), { count: 3n }])("reports a failure that JSON cannot hold", (value) =>
    Effect.map(Effect.flip(launch(Effect.fail(value))), (error) => {
      expect(error.error).toBe(value)
      expect(error.message).toContain("{ count: 3n }")
    })
  )

  it.effect("runs where it cannot be interrupted, as in a resource's acquisition", () =>
    Effect.gen(function* () {
      const worker = Effect.flatMap(Collective, (group) => (group.attempt ? group.allReduce(1) : Effect.fail("once")))
      expect(yield* Effect.uninterruptible(launch(worker, { worldSize: 2, restart: 1 }))).toEqual([2, 2])
    })
  )

  it.effect("keeps a defect of its clean-up when it is interrupted", () =>
    Effect.gen(function* () {
      const began = yield* Deferred.make<void>()
      const write = ({ _tag }) => (_tag === "AttemptEnded" ? Effect.die("a full disk") : Effect.void)
      const worker = Effect.zipRight(Deferred.succeed(began, undefined), Effect.never)
      const job = yield* Effect.fork(Effect.provide(launch(worker), MemoryJournal.layer({ write })))
      yield* began
      const cause = yield* Effect.cause(yield* Fiber.interrupt(job))
      expect([...Cause.defects(cause)]).toEqual(["a full disk"])
    })
  )

  it.effect("refuses what is no worker", () =>
    Effect.map(Effect.flip(launch((() => barrier) as never)), (error) =>
      expect(error.message).toContain("must be an Effect")
    )
  )

  it.live("runs and restarts any command, with torchrun's variables and its own", () =>
    Effect.gen(function* () {
      const script = "exit $((RANK * (CODE + 10 * TORCHELASTIC_RESTART_COUNT + 100 * TORCHELASTIC_MAX_RESTARTS)))"
      const worker = { command: "sh", args: ["-c", script], env: { CODE: "3" } }
      const error = yield* Effect.flip(launch(worker, { worldSize: 2, restart: 1 }))
      expect(error).toMatchObject({ _tag: "WorkerExitedError", ranks: [1], code: 113 })
      expect(yield* launch(worker)).toEqual([undefined])
    })
  )

  it.effect("reports a worker that interrupts itself", () =>
    Effect.gen(function* () {
      const error = yield* Effect.flip(launch(onRank(1, Effect.interrupt), { worldSize: 2 }))
      expect(error).toMatchObject({ _tag: "UserExceptionWithTraceback", ranks: [1] })
    })
  )

  it.effect("reads settings from Config, in either form, and lets options win", () =>
    Effect.gen(function* () {
      const worker = Effect.zip(onRank(1, Effect.never), barrier)
      for (const [text, options, seconds] of [
        ["30", {}, 30],
        ["20 seconds", {}, 20],
        ["30", { collectiveTimeout: "5 seconds" }, 5]
      ] as const) {
        const config = configured({ REGROUP_WORLD_SIZE: "2", REGROUP_COLLECTIVE_TIMEOUT: text })
        const error = yield* after("50 seconds", Effect.flip(config(launch(worker, options))))
        expect(error.message).toContain(`The limit is ${seconds} s`)
      }
    })
  )

  it.effect.each([
    [{ worldSize: 0 }, {}, "worldSize must be a whole number from 1"],
    [{ worldSize: 1.5 }, {}, "worldSize must be"],
    [{ restart: -2 }, {}, "restart must be"],
    [{ collectiveTimeout: 0 }, {}, "collectiveTimeout must be a duration above 0"],
    [{ hangWarn: Number.NaN }, {}, "hangWarn must be"],
    [{ recovery: "inplace" }, {}, "recovery must be"],
    [{}, { REGROUP_HANG_WARN: "soon" }, "REGROUP_HANG_WARN must be a duration"]
  ] as const)("refuses a bad setting by name: %j", ([options, variables, message]) =>
    Effect.gen(function* () {
      const error = yield* Effect.flip(configured(variables)(launch(Effect.void, options)))
      expect(error).toMatchObject({ _tag: "WorkerGroupStartupFailedError", cause: expect.stringContaining(message) })
    })
  )

  it.effect("names a module that is not there", () =>
    Effect.gen(function* () {
      expect((yield* Effect.flip(launch("no-such-worker.js"))).message).toMatch(/no module at .*no-such-worker.js/)
    })
  )

  it.effect("records into the context's journal, and gives an observer the same events", () =>
    Effect.gen(function* () {
      const [written, observed] = [[], []]
      const journal = MemoryJournal.layer({ write: (entry) => Effect.sync(() => written.push(entry)) })
      const worker = Effect.flatMap(Monitor, (monitor) => monitor.report({ loss: 0.5 }, { step: 3 }))
      const observe = Stream.runForEach((entry) => Effect.sync(() => observed.push(entry)))
      yield* Effect.provide(launch(worker, { observe }), journal)
      expect(observed).toEqual(written)
      expect(observed).toContainEqual(expect.objectContaining({ _tag: "Reported", step: 3, metrics: { loss: 0.5 } }))
      expect(observed.at(-1)).toMatchObject({ _tag: "JobEnded", status: "succeeded" })
    })
  )

  it.effect("leaves behind, with a warning, a fiber that cannot be stopped", () =>
    Effect.gen(function* () {
      const release = yield* Deferred.make<void>()
      const worker = Effect.all([
        barrier,
        onRank(0, Effect.uninterruptible(release)),
        Effect.delay(Effect.fail("x"), 1)
      ])
      const { value, warnings } = yield* after(
        "31 seconds",
        withWarnings(Effect.flip(launch(worker, { worldSize: 2 })))
      )
      expect(value.ranks).toEqual([1])
      expect(warnings).toEqual([expect.stringContaining("rank 0 has not stopped")])
      yield* Deferred.succeed(release, undefined)
    })
  )
})

describe("Collective", () => {
  it.effect("only warns of a late rank by default", () =>
    Effect.gen(function* () {
      const worker = Effect.zip(onRank(0, Effect.sleep("90 seconds")), barrier)
      const { warnings } = yield* after("90 seconds", withWarnings(launch(worker, { worldSize: 3 })))
      expect(warnings).toEqual(["rank 0 has not reached barrier #1, which ranks 1-2 entered 60 s ago"])
    })
  )

  it.effect("lets a rank try again after a payload that was too large", () =>
    Effect.gen(function* () {
      const worker = Effect.flatMap(Collective, ({ allGather, rank }) =>
        allGather(Schema.String, "x".repeat(rank === 1 ? 2 ** 21 : 1)).pipe(
          Effect.catchTag("CollectiveUsageError", () => allGather(Schema.String, "-"))
        )
      )
      const [first] = yield* after("1 second", launch(worker, { worldSize: 8, collectiveTimeout: "1 second" }))
      expect(first.join("")).toBe("x-xxxxxx")
    })
  )

  it.effect("counts distinct ranks, not calls", () =>
    Effect.gen(function* () {
      const twice = Effect.all([barrier, barrier], { concurrency: 2 })
      const worker = Effect.zip(onRank(1, Effect.never), twice)
      const error = yield* after(1000, Effect.flip(launch(worker, { worldSize: 2, collectiveTimeout: 1000 })))
      expect(error).toMatchObject({ _tag: "CollectiveTimeoutError", missingRanks: [1], waitingRanks: [0] })
    })
  )

  it.effect("fails a mismatch with no time passing, though a rank never comes", () =>
    Effect.gen(function* () {
      const gather = Effect.flatMap(Collective, (group) => group.allGather(Schema.Number, 1))
      const worker = Effect.all([onRank(3, Effect.never), onRank(0, gather), barrier])
      const error = yield* Effect.flip(launch(worker, { worldSize: 4 }))
      expect(error).toMatchObject({ _tag: "CollectiveMismatchError", ranks: [0] })
    })
  )

  it.effect("releases the waiters of a destroyed subgroup, and the job goes on", () =>
    Effect.gen(function* () {
      const worker = Effect.gen(function* () {
        const group = yield* Collective
        const pair = yield* group.subgroup("pair", [0, 1])
        const waited = group.rank === 0 ? yield* Effect.flip(pair.barrier) : yield* Effect.delay(pair.destroy, 10)
        yield* group.barrier
        return waited?._tag
      })
      expect(yield* after(10, launch(worker, { worldSize: 2 }))).toEqual(["CollectiveAbortedError", undefined])
    })
  )

  it.effect("names the rank whose Schema cannot read a broadcast", () =>
    Effect.gen(function* () {
      const worker = Effect.flatMap(Collective, (group) =>
        group.broadcast(group.rank ? Schema.Number : Schema.String, "x")
      )
      const error = yield* Effect.flip(launch(worker, { worldSize: 2 }))
      expect(error).toMatchObject({ _tag: "CollectiveUsageError", ranks: [1] })
    })
  )
})

describe("Monitor", () => {
  it.effect("lets the first signal win, and keeps every reporter", () =>
    Effect.gen(function* () {
      const reporters = []
      const worker = Effect.gen(function* () {
        const [{ rank }, monitor] = yield* Effect.all([Collective, Monitor])
        yield* barrier
        const signal = monitor.signal(`from ${rank}`)
        yield* rank === 2 ? Effect.zipRight(signal, Effect.never) : Effect.ensuring(Effect.never, signal)
      })
      const observe = Stream.runForEach((event) =>
        Effect.sync(() => event._tag === "RankFailed" && reporters.push(event))
      )
      expect(yield* Effect.flip(launch(worker, { worldSize: 3, observe }))).toMatchObject({ error: "from 2" })
      expect(reporters.map(({ summary }) => summary)).toEqual(["from 2", "from 0", "from 1"])
    })
  )

  it.effect("holds a slow starter to the startup timeout, not the collective's", () =>
    Effect.gen(function* () {
      const worker = (delay: number) =>
        Effect.all([onRank(1, Effect.sleep(delay)), Effect.flatMap(Monitor, ({ ready }) => ready), barrier])
      const options = { worldSize: 2, readiness: "manual", collectiveTimeout: 1000, startupTimeout: 5000 } as const
      expect(yield* after(4000, launch(worker(4000), options))).toHaveLength(2)
      const error = yield* after(6000, Effect.flip(launch(worker(6000), options)))
      expect(error).toMatchObject({ _tag: "WorkerGroupStartupTimeoutError", ranks: [1], numWorkers: 2 })
    })
  )

  it.effect("keeps liveness and progress apart", () =>
    Effect.gen(function* () {
      const options = { healthCheckTimeout: "4 seconds", progressTimeout: "10 seconds" } as const
      const idle = yield* after("10 seconds", Effect.flip(launch(Effect.never, options)))
      expect(idle).toMatchObject({ _tag: "WorkerHealthCheckTimeoutError", check: "progress" })

      const stuckCheck = Effect.flatMap(Monitor, (monitor) => monitor.healthCheck("device", Effect.never))
      const silent = yield* after("10 seconds", Effect.flip(launch(Effect.zip(stuckCheck, Effect.never), options)))
      expect(silent).toMatchObject({ _tag: "WorkerHealthCheckTimeoutError", check: "liveness" })
    })
  )

  it.effect("lets progress, and a section, hold off the deadline", () =>
    Effect.gen(function* () {
      const worker = Effect.gen(function* () {
        const monitor = yield* Monitor
        yield* Effect.repeatN(Effect.delay(monitor.progress, "8 seconds"), 2)
        return yield* monitor.section("eval", { timeout: "2 hours" })(Effect.delay(Effect.succeed("done"), "1 minute"))
      })
      expect(yield* after("2 hours", launch(worker, { progressTimeout: "10 seconds" }))).toEqual(["done"])
    })
  )

  it.effect("runs a health check at each interval until its scope closes", () =>
    Effect.gen(function* () {
      let runs = 0
      const check = Effect.flatMap(Monitor, (monitor) =>
        monitor.healthCheck(
          "few",
          Effect.sync(() => ++runs <= 3)
        )
      )
      const worker = (millis: number) =>
        Effect.zip(Effect.scoped(Effect.zip(check, Effect.sleep(millis))), Effect.sleep(500))
      yield* after(900, launch(worker(350), { monitorInterval: 100 }))
      expect(runs).toBe(3)
      const error = yield* after(900, Effect.flip(launch(worker(350), { monitorInterval: 100 })))
      expect(error).toMatchObject({ _tag: "WorkerHealthCheckFailedError", failure: "it answered false" })
    })
  )
})
