/** `effect-regroup/v4` with fibers, from the source. test/package/effect4.test.ts has processes and the packed package. */

import { Effect as Effect3 } from "effect"
import * as Core from "effect-regroup/testing"
import {
  Checkpoints,
  Collective,
  CollectiveTimeoutError,
  CustomDeviceStream,
  DeviceStream,
  HostedRendezvous,
  Inbox,
  isJobError,
  JobError,
  launch,
  Monitor,
  Recovery,
  RequestError,
  Restart,
  start,
  UserExceptionWithTraceback,
  unwrapErrors,
  WorkerExitedError
} from "effect-regroup/v4"
import { Faults, simulate, TestWorker } from "effect-regroup/v4/testing"
import {
  Cause,
  Clock,
  ConfigProvider,
  Context,
  Data,
  DateTime,
  Duration,
  Effect,
  Equal,
  Exit,
  Fiber,
  HashMap,
  Layer,
  Logger,
  Metric,
  Option,
  References,
  Result,
  Schedule,
  Schema,
  type Scope,
  Stream,
  Tracer
} from "effect4"
import { Rpc, RpcGroup, RpcMiddleware } from "effect4/rpc"
import { TestClock } from "effect4/testing"
import { describe, expect, it } from "vitest"
import { scheduleToCore } from "../../src/v4/bridge/schedules.js"

type Body = () => Generator<Effect.Effect<unknown, unknown, Scope.Scope>, void>

const live = (name: string, body: Body) => it(name, () => Effect.runPromise(Effect.scoped(Effect.gen(body))))
const timed = (name: string, body: Body) =>
  it(name, () => Effect.runPromise(Effect.provide(Effect.scoped(Effect.gen(body)), TestClock.layer())))

/** What the effect has come to after one `adjust`, with no yield before it. */
const after = Effect.fnUntraced(function* <A, E, R>(duration: Duration.Input, effect: Effect.Effect<A, E, R>) {
  const fiber = yield* Effect.forkChild(effect)
  yield* TestClock.adjust(duration)
  return yield* fiber.pollUnsafe() ?? Effect.die(new Error("it has not ended"))
})

const minutes = Effect.map(Clock.currentTimeMillis, (now) => now / 60_000)

const collectLogs = () => {
  const logs: Array<{ level: string; message: unknown; annotations: object }> = []
  const logger = Logger.make(({ fiber, logLevel, message }) => {
    logs.push({ level: logLevel, message, annotations: fiber.getRef(References.CurrentLogAnnotations) })
  })
  return { logs, layer: Logger.layer([logger]) }
}

class Diverged extends Data.TaggedError("Diverged")<{ readonly step: number }> {}

describe("TestClock", () => {
  timed("drives a job exactly, from the very first adjust", function* () {
    const starts: Array<number> = []
    const worker = Effect.gen(function* () {
      const group = yield* Collective
      if (group.rank === 0) starts.push(yield* minutes)
      yield* Effect.sleep("1 minute")
      for (let round = 0; round < 5; round++) yield* Effect.andThen(group.barrier, Effect.yieldNow)
      if (group.rank === 2 && group.attempt < 2) yield* Effect.never
      return yield* group.allReduce(1)
    })
    const options = {
      hangWarn: "off",
      collectiveTimeout: { hours: 1 },
      restart: Schedule.spaced("10 minutes")
    } as const
    expect(yield* after("143 minutes", launch(worker, { worldSize: 4, ...options }))).toEqual([4, 4, 4, 4])
    expect(starts).toEqual([0, 71, 142])
  })

  timed("waits for many rounds before the first sleep, in jobs that are forked twice over", function* () {
    const worker = Effect.gen(function* () {
      const group = yield* Collective
      for (let round = 0; round < 50; round++) yield* group.allReduce(1)
      return yield* Effect.delay(minutes, "1 minute")
    })
    const job = Effect.flatMap(Effect.forkChild(launch(worker, { worldSize: 8 })), Fiber.join)
    const both = Effect.all([job, job], { concurrency: 2 })
    expect(yield* after("1 minute", both)).toEqual(Array(2).fill(Array(8).fill(1)))
  })

  timed("drives a started job, and a kernel takes no time", function* () {
    const worker = Effect.gen(function* () {
      const square = yield* (yield* DeviceStream).enqueue((x: number) => x * x, 7)
      return yield* Effect.delay(Effect.all([square.result, minutes]), "1 minute")
    })
    const job = yield* start(worker)
    yield* TestClock.adjust("1 minute")
    expect(yield* job.await).toEqual([[49, 1]])
  })
})

describe("the application's services", () => {
  live("give the settings, and whatever else a worker needs", function* () {
    class Dataset extends Context.Service<Dataset, ReadonlyArray<string>>()("Dataset") {}
    const worker = Effect.zipWith(Collective, Dataset, ({ rank }, data) => data[rank])
    const withSize = (size: string) =>
      launch(worker).pipe(
        Effect.provideService(Dataset, ["a", "b"]),
        Effect.provide(ConfigProvider.layer(ConfigProvider.fromEnv({ env: { REGROUP_WORLD_SIZE: size } })))
      )
    expect(yield* withSize("2")).toEqual(["a", "b"])
    expect((yield* Effect.flip(withSize("two"))).message).toContain("REGROUP_WORLD_SIZE must be a whole number")
  })

  timed("get the workers' logs and the supervisor's, at the application's level", function* () {
    const { layer, logs } = collectLogs()
    const worker = Effect.gen(function* () {
      const group = yield* Collective
      if (group.rank === 1)
        yield* Effect.sleep("2 minutes").pipe(Effect.withSpan("load"), Effect.andThen(Effect.logDebug("loaded")))
      yield* group.barrier
    })
    const job = launch(worker, { worldSize: 2 }).pipe(Effect.annotateLogs({ user: "ada" }), Effect.provide(layer))
    yield* after("2 minutes", Effect.provideService(job, References.MinimumLogLevel, "Debug"))
    expect(logs).toEqual([
      {
        level: "Warn",
        message: [expect.stringMatching(/rank 1 has not reached barrier/)],
        annotations: expect.objectContaining({ user: "ada" })
      },
      { level: "Debug", message: ["loaded"], annotations: { user: "ada", rank: 1 } }
    ])
    yield* after("2 minutes", Effect.provideService(job, References.MinimumLogLevel, "Error"))
    expect(logs).toHaveLength(2)
  })

  live("get a warning of a rendezvous that is provided, and so not used", function* () {
    const { layer, logs } = collectLogs()
    const rendezvous = HostedRendezvous.layer({ jobId: "a", nodes: 2, endpoint: { host: "127.0.0.1", port: 1 } })
    yield* Effect.provide(launch(Effect.void), [layer, rendezvous])
    expect(logs).toMatchObject([{ message: [expect.stringContaining("give the layer as the option rendezvous")] }])
  })

  live("get one trace, from the caller's span to the worker's", function* () {
    const spans: Array<Tracer.Span> = []
    const tracer = Tracer.make({ span: (options) => spans[spans.push(new Tracer.NativeSpan(options)) - 1] })
    const worker = Monitor.use((monitor) => Effect.void.pipe(Effect.withSpan("step"), monitor.section("train")))
    yield* launch(worker).pipe(Effect.withSpan("app"), Effect.withTracer(tracer))
    const path = (span: Tracer.AnySpan | undefined): Array<string> =>
      span?._tag === "Span" ? [...path(Option.getOrUndefined(span.parent)), span.name] : []
    expect(path(spans.find(({ name }) => name === "step")).join(" ")).toMatch(/^app .*regroup.worker train step$/)
    expect(spans.filter(({ name }) => name === "train")).toHaveLength(1)
    expect(spans.filter(({ status }) => status._tag !== "Ended")).toEqual([])
  })

  live("get the metrics, in their own registry and with their own attributes", function* () {
    const worker = Effect.gen(function* () {
      yield* (yield* Monitor).report({ loss: 0.5 })
      if ((yield* Collective).attempt === 0) yield* new Diverged({ step: 1 })
    })
    const snapshot = yield* launch(worker, { restart: 1 }).pipe(
      Effect.andThen(Metric.snapshot),
      Effect.provideService(Metric.CurrentMetricAttributes, { job: "a" }),
      Effect.provideService(Metric.MetricRegistry, new Map())
    )
    expect(Object.fromEntries(snapshot.map((metric) => [metric.id, metric]))).toMatchObject({
      regroup_attempts_total: { type: "Counter", attributes: { job: "a" }, state: { count: 2 } },
      regroup_failures_total: { attributes: { job: "a", error: "UserExceptionWithTraceback" }, state: { count: 1 } },
      regroup_reported: { type: "Gauge", attributes: { name: "loss" }, state: { value: 0.5 } },
      regroup_recovery_seconds: { type: "Histogram", state: { count: 1 } }
    })
  })
})

describe("errors", () => {
  timed("are Effect 4's classes, with its durations, and fit their Schema", function* () {
    const worker = Collective.use((group) => (group.rank === 0 ? group.barrier : Effect.withSpan(Effect.never, "load")))
    const job = launch(worker, { worldSize: 2, collectiveTimeout: Duration.seconds(5) })
    const error = yield* after("5 seconds", Effect.flip(job))
    expect(error).toBeInstanceOf(CollectiveTimeoutError)
    expect(error).toMatchObject({
      missingRanks: [1],
      timeout: Duration.seconds(5),
      message: expect.stringContaining("rank 1")
    })
    expect(error.stacks[0]).toEqual({ ranks: [1], stack: "  in load" })
    expect(isJobError(error)).toBe(true)
    const json = JSON.parse(JSON.stringify(yield* Schema.encodeEffect(JobError)(error)))
    expect(json).toMatchObject({ _tag: "CollectiveTimeoutError", timeout: 5000 })
    expect(yield* Schema.decodeUnknownEffect(JobError)(json)).toMatchObject({ message: error.message })
  })

  live("keep a worker's own error, and its frames", function* () {
    const own = new Diverged({ step: 3 })
    const error = yield* Effect.flip(launch(Effect.fail(own)))
    expect(error).toBeInstanceOf(UserExceptionWithTraceback)
    expect(error).toMatchObject({ expected: true, summary: 'Diverged: {"step":3}' })
    expect(Cause.pretty(Cause.fail(error))).toMatch(/failed with Diverged.*\n +at .*face\.test\.ts/)
    expect(yield* Effect.flip(unwrapErrors(launch(Effect.fail(own))))).toBe(own)
  })

  live("that a worker makes of Regroup's classes stand as they are", function* () {
    const own = new WorkerExitedError({ ranks: [0], host: "h", code: 3, signal: null, lastOutput: "" })
    expect(yield* Effect.flip(launch(Effect.fail(own)))).toMatchObject({
      _tag: "WorkerExitedError",
      message: "rank 0 on h exited with code 3"
    })
  })

  live("name a bad option", function* () {
    const messageOf = (options: object, worker: unknown = Effect.void) =>
      Effect.map(Effect.flip(launch(worker, options)), ({ message }) => message)
    expect(yield* messageOf({ collectiveTimeout: Duration.seconds(-5) })).toContain(
      "collectiveTimeout must be a duration above 0"
    )
    expect(yield* messageOf({ hangWarn: "soon" })).toContain("hangWarn must be a duration")
    expect(yield* messageOf({ workerGroup: Layer.empty })).toContain("has no option workerGroup")
    expect(yield* messageOf({}, Effect3.void)).toContain('import launch from "effect-regroup"')
  })
})

describe("restart policies", () => {
  const failing = (errors: ReadonlyArray<unknown>) =>
    Collective.use(({ attempt }) => (attempt < errors.length ? Effect.fail(errors[attempt]) : minutes))
  const diverged = (...steps: Array<number>) => failing(steps.map((step) => new Diverged({ step })))

  timed("give a worker's own tags their own schedules, afresh for each job", function* () {
    const early = Schedule.while(Schedule.spaced("1 minute"), ({ input }) => input.step < 5)
    const restart = Restart.byTag({ Diverged: early }, 1)
    expect(
      yield* after(
        "2 minutes",
        launch(failing([new Diverged({ step: 1 }), "other", new Diverged({ step: 2 })]), { restart })
      )
    ).toEqual([2])
    expect(yield* after(0, launch(failing(["other"]), { restart }))).toEqual([2])
    expect(yield* after(0, Effect.flip(launch(failing(["one", "two"]), { restart })))).toMatchObject({ error: "two" })
    expect(yield* after(0, Effect.flip(launch(diverged(5), { restart })))).toMatchObject({ error: { step: 5 } })
  })

  timed("compose with Effect's own", function* () {
    const restart = Schedule.max([
      Restart.window(2, "1 hour"),
      Restart.backoff({ base: "1 minute", max: "1 hour", healthyAfter: "1 hour" })
    ])
    const [at] = yield* after("1 minute", launch(diverged(1, 2), { restart }))
    expect(at).toBeGreaterThanOrEqual(0.6)
    expect(yield* after("1 minute", Effect.flip(launch(diverged(1, 2, 3), { restart })))).toMatchObject({
      error: { step: 3 }
    })
  })

  it("go back to an earlier state, as when another node's verdict has won", async () => {
    const { initial, step } = scheduleToCore(Schedule.recurs(2), { rewinds: true })
    const from = (state: unknown) => Effect3.runPromise(step(0, "error", state))
    const [first] = await from(initial)
    await from(first)
    const [second, , decision] = await from(first)
    expect([decision._tag, (await from(second))[2]._tag]).toEqual(["Continue", "Done"])
  })
})

describe("a worker's services", () => {
  class Point extends Schema.Class<Point>("Point")({ x: Schema.FiniteFromString }) {}
  const Tree = Schema.Struct({ took: Schema.Duration, below: Schema.Array(Schema.suspend(() => Tree)) })
  it.for([
    ["an Option of a class", Schema.Option(Point), Option.some(new Point({ x: 1 }))],
    ["a Result", Schema.Result(Schema.BigInt, Schema.String), Result.succeed(2n)],
    ["a DateTime", Schema.Option(Schema.DateTimeUtc), Option.some(DateTime.makeUnsafe(4))],
    ["a HashMap", Schema.HashMap(Schema.String, Schema.Number), HashMap.make(["a", Number.NaN])],
    ["a tree of Durations", Tree, { took: Duration.seconds(3), below: [{ took: Duration.infinity, below: [] }] }],
    [
      "what JSON cannot hold",
      Schema.Tuple([Schema.Date, Schema.instanceOf(Float32Array), Schema.Unknown]),
      [new Date(5), Float32Array.of(6), new Set([7])]
    ]
  ])("carry %s", async ([, schema, value]) => {
    const worker = Collective.use((group) => group.broadcast(schema, group.rank === 0 ? value : undefined))
    const [, received] = await Effect.runPromise(launch(worker, { worldSize: 2 }))
    expect(received).not.toBe(value)
    expect(Equal.equals(received, value)).toBe(true)
    expect(Schema.is(schema)(received)).toBe(true)
  })

  live("say why a value does not fit", function* () {
    const error = yield* Effect.flip(launch(Collective.use((group) => group.allGather(Schema.Int, 0.5))))
    expect(error).toMatchObject({
      _tag: "CollectiveUsageError",
      message: expect.stringContaining("Expected an integer")
    })
  })

  live("save and resume", function* () {
    const worker = Effect.gen(function* () {
      const checkpoints = yield* Checkpoints
      const latest = yield* checkpoints.latest
      if (Option.isSome(latest)) return `${latest.value.step} ${yield* latest.value.readString("state")}`
      yield* checkpoints.save({ step: 7 }, (folder) => folder.write("state", "saved"))
      return yield* new Diverged({ step: 8 })
    })
    expect(yield* launch(worker, { restart: 1 })).toEqual(["7 saved"])
  })

  timed("use the Collective of a workerLayer, which is built for each rank", function* () {
    const heard: Array<string> = []
    const workerLayer = Layer.effect(
      Collective,
      Effect.map(Collective, (group) => ({
        ...group,
        allGather: (schema, value) =>
          Effect.tap(
            group.allGather(schema, value),
            Effect.sync(() => heard.push(`gather ${group.rank}`))
          ),
        abort: (cause) => Effect.sync(() => void heard.push(`abort ${Duration.format(cause.timeout)}`))
      }))
    )
    const worker = Effect.gen(function* () {
      const agreed = yield* (yield* Recovery).agree([1, 2])
      if ((yield* Collective).rank === 1) return agreed
      const stream = yield* CustomDeviceStream.make(
        { synchronize: Effect.never },
        { timeout: "1 second", abortTimeout: 0 }
      )
      return (yield* Effect.flip(stream.synchronize))._tag
    })
    expect(yield* after("1 second", launch(worker, { worldSize: 2, workerLayer }))).toEqual([
      "StreamSyncTimeoutError",
      Option.some(2)
    ])
    expect(heard.toSorted()).toEqual(["abort 1s", "gather 0", "gather 1"])
  })
})

describe("a started job", () => {
  class Refused extends Schema.TaggedError<Refused>()("Refused", { at: Schema.Date }) {}
  const Work = Rpc.make("Work", {
    payload: { seconds: Schema.Int },
    success: Schema.Option(Schema.Number),
    error: Refused
  })
  const Size = Rpc.make("Size", { success: Schema.Number })
  const interrupted: Array<number> = []
  const server = Effect.gen(function* () {
    const [group, inbox] = yield* Effect.all([Collective, Inbox])
    yield* inbox.serve(RpcGroup.make(Work, Size), {
      Size: () => Effect.succeed(group.worldSize),
      Work: Effect.fnUntraced(function* ({ seconds }) {
        if (seconds < 0) return yield* new Refused({ at: new Date(1) })
        if (seconds === 13 && group.attempt === 0) throw new RangeError("unlucky")
        yield* Effect.onInterrupt(Effect.sleep({ seconds }), () => Effect.sync(() => interrupted.push(seconds)))
        return Option.some(group.rank)
      })
    })
  })
  const options = { recovery: "one-for-one", restart: 1 } as const

  timed("answers an Rpc with its result or its error, and interrupts its handler with the caller", function* () {
    const job = yield* start(server, options)
    expect(yield* after("1 second", job.call(Work, { seconds: 1 }))).toEqual(Option.some(0))
    const refused = yield* Effect.flip(job.call(Work, { seconds: -1 }))
    expect([refused instanceof Refused, refused.at]).toEqual([true, new Date(1)])
    const unfit = yield* Effect.flip(job.call(Work, { seconds: 0.5 }))
    expect(unfit).toBeInstanceOf(RequestError)
    expect(unfit).toMatchObject({ reason: "Encoding", detail: expect.stringContaining("Expected an integer") })
    expect(yield* Effect.flip(job.call(Rpc.make("Other")))).toMatchObject({ reason: "Unknown" })
    expect(yield* after("1 second", Effect.timeoutOption(job.call(Work, { seconds: 9 }), "1 second"))).toEqual(
      Option.none()
    )
    expect(interrupted).toEqual([9])
  })

  timed("fails a call whose rank is lost, so that a retry is answered", function* () {
    const job = yield* start(server, options)
    const errors: Array<string> = []
    const call = Effect.tapError(job.call(Work, { seconds: 13 }), (error) =>
      Effect.sync(() => errors.push(error.summary))
    )
    expect(yield* after("13 seconds", Effect.retry(call, { times: 1 }))).toEqual(Option.some(0))
    expect(errors).toEqual(["RangeError: unlucky"])
  })

  timed("is resized, shows its status and events, and stops", function* () {
    const job = yield* start(server, options)
    const events = yield* Effect.forkChild(Stream.runCollect(job.events))
    yield* job.resize(3)
    expect(yield* job.call(Size)).toBe(3)
    expect((yield* job.status).ranks).toHaveLength(3)
    expect(yield* Effect.flip(job.resize(0))).toMatchObject({ _tag: "ResizeError" })
    yield* job.stop
    const error = yield* Effect.flip(job.await)
    expect(error._tag).toBe("JobInterruptedError")
    const all = yield* Fiber.join(events)
    expect([all[0]._tag, all.at(-1)._tag]).toEqual(["JobStarted", "JobEnded"])
    expect(all.find(({ _tag }) => _tag === "AttemptDecided").verdict.restartAfter).toEqual(Duration.zero)
  })

  live("refuses an Rpc whose middleware it would skip, and one that streams", function* () {
    class Auth extends RpcMiddleware.Service<Auth>()("Auth") {}
    const summaryOf = (rpc: Rpc.Any) =>
      Effect.map(
        Effect.flip(launch(Inbox.use((inbox) => inbox.serve(rpc, { Size: () => Effect.succeed(1) })))),
        ({ summary }) => summary
      )
    expect(yield* summaryOf(Size.middleware(Auth))).toContain("runs no middleware")
    expect(yield* summaryOf(Rpc.make("Size", { stream: true }))).toContain("is a stream")
  })

  live("runs its workers' finalizers when its scope closes", function* () {
    const exits: Array<boolean> = []
    const worker = Effect.andThen(
      Effect.addFinalizer((exit) => Effect.sync(() => exits.push(Exit.hasInterrupts(exit)))),
      server
    )
    yield* Effect.scoped(Effect.flatMap(start(worker), (job) => job.call(Size)))
    expect(exits).toEqual([true])
  })
})

describe("the test kit", () => {
  timed("injects faults", function* () {
    const worker = Collective.use((group) => Effect.delay(Effect.as(group.barrier, group.attempt), "1 minute"))
    const faults = Faults.layer(
      Faults.crash({ rank: 1, after: { seconds: 30 } }),
      Faults.slowStart({ rank: 0, attempt: 1 }, "30 seconds")
    )
    const job = Effect.provide(launch(worker, { worldSize: 2, restart: 1 }), faults)
    expect(yield* after("1 hour", Effect.all([job, minutes]))).toEqual([[1, 1], 2])
  })

  timed("gives one worker its services", function* () {
    const Rank = Rpc.make("Rank", { success: Schema.Number })
    const log: Array<string> = []
    const worker = Effect.gen(function* () {
      const [group, monitor, inbox] = yield* Effect.all([Collective, Monitor, Inbox])
      yield* Effect.addFinalizer(() => Effect.sync(() => log.push("finalized")))
      yield* monitor.healthCheck(
        "disk",
        Effect.map(minutes, (now) => now < 1)
      )
      yield* monitor.report({ sum: yield* group.allReduce(1) }, { step: 1 })
      yield* inbox.serve(Rank, { Rank: () => Effect.succeed(group.rank) })
      return yield* group.allGather(Schema.Number, 5)
    })
    const test = Effect.gen(function* () {
      const fiber = yield* Effect.forkChild(worker)
      expect(yield* TestWorker.call(Rank)).toBe(1)
      yield* TestWorker.stop
      expect(yield* Fiber.join(fiber)).toEqual([0, 5, 20])
      yield* TestClock.adjust("1 minute")
      const { failures, reports } = yield* TestWorker.heard
      expect(reports).toEqual([{ step: 1, metrics: { sum: 21 } }])
      expect(failures.map((error) => [isJobError(error), error.check])).toEqual([[true, "disk"]])
      expect(log).toEqual([])
    })
    yield* Effect.provide(test, TestWorker.layer({ rank: 1, worldSize: 3, peers: ({ rank }) => 10 * rank }))
    expect(log).toEqual(["finalized"])
  })

  it("simulates a seed as the core does", async () => {
    const simulation = await Effect.runPromise(simulate(1))
    expect(simulation.transcript[0]).toContain("JobStarted")
    expect(simulation).toEqual(await Effect3.runPromise(Core.simulate(1)))
  })
})
