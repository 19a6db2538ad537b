import { describe, expect, it } from "@effect/vitest"
import { Chunk, Clock, Effect, Exit, Fiber, Layer, Logger, Schema, Scope, Stream, TestClock } from "effect"
import { Collective, Devices, Inbox, launch, Monitor, maxPayloadBytes, Shutdown, start } from "effect-regroup"
import { Halve, Odd, serve, Work } from "./requests.js"
import { attemptsOf, within } from "./support.js"

const timed = <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.zip(effect, Clock.currentTimeMillis)

describe("a job's handle", () => {
  it.scoped("gives the results, the events and a status that is never behind", () =>
    Effect.gen(function* () {
      const worker = Effect.gen(function* () {
        const { rank } = yield* Collective
        yield* (yield* Monitor).report({ loss: 0.5 }, { step: 3 })
        return yield* Effect.delay(Effect.succeed(rank), 1000)
      })
      const job = yield* start(worker, { worldSize: 2 })
      const early = yield* Effect.fork(Stream.runCollect(job.events))
      yield* Fiber.interrupt(yield* Effect.fork(job.await))
      yield* TestClock.adjust(500)
      expect(yield* job.status).toMatchObject({
        ...{ status: "running", supervisor: "alive", activity: "training", ranks: [{ rank: 0 }, { rank: 1 }] },
        metrics: [{ name: "loss", value: 0.5, step: 3 }]
      })
      expect(yield* within(500, job.await)).toEqual([0, 1])
      expect(yield* job.status).toMatchObject({ status: "succeeded", exitCode: 0, supervisor: "exited" })
      const events = Chunk.toArray(yield* Fiber.join(early))
      expect([events[0]._tag, events.at(-1)._tag]).toEqual(["JobStarted", "JobEnded"])
      expect(Chunk.toArray(yield* Stream.runCollect(job.events))).toEqual(events)
      yield* job.stop
      expect(yield* Effect.flip(job.resize(3))).toMatchObject({ _tag: "ResizeError", reason: "the job has ended" })
      expect(yield* Effect.flip(job.call(new Halve({ n: 2n })))).toMatchObject({ reason: "Stopped" })
    })
  )

  it.effect("ends the job, and the calls that wait, with its scope", () =>
    Effect.gen(function* () {
      const scope = yield* Scope.make()
      const job = yield* Scope.extend(start(serve()), scope)
      const calls = yield* Effect.forkAll([1, 2].map(() => Effect.flip(job.call(new Work({ millis: 1000 })))))
      yield* TestClock.adjust(1)
      yield* Scope.close(scope, Exit.void)
      expect((yield* Fiber.join(calls)).map(({ reason }) => reason)).toEqual(["Interrupted", "Stopped"])
      expect((yield* job.status).status).toBe("interrupted")
    })
  )

  it.scoped("refuses a bad option at the start", () =>
    Effect.gen(function* () {
      expect((yield* Effect.flip(start(Effect.void, { worldSize: 0 }))).message).toContain("worldSize")
    })
  )

  it.scoped("resizes with a free restart, which loses no request", () =>
    Effect.gen(function* () {
      const job = yield* start(serve(), { worldSize: 1 })
      const calls = yield* Effect.forkAll(Array.from({ length: 4 }, () => job.call(new Work({ millis: 1000 }))))
      yield* TestClock.adjust(100)
      expect(yield* within(900, timed(job.resize(3)))).toEqual([undefined, 1000])
      const answers = yield* within(1000, Fiber.join(calls))
      expect(answers.map(({ attempt, rank }) => `${attempt}.${rank}`)).toEqual(["0.0", "1.0", "1.1", "1.2"])
      yield* job.resize(3)
      for (const size of [0, 1.5, Number.NaN]) expect((yield* Effect.flip(job.resize(size)))._tag).toBe("ResizeError")
      expect(yield* attemptsOf(job)).toEqual(["1 resized", "3 null"])
    })
  )

  it.scoped("resizes only within what one's own devices offer", () =>
    Effect.gen(function* () {
      const devices = Layer.succeed(Devices, { place: Effect.succeed({ workers: [{}, {}, {}] }), check: Effect.void })
      const job = yield* start(Effect.never, { devices })
      yield* TestClock.adjust(1)
      expect((yield* Effect.flip(job.resize(4))).message).toContain("its devices have room for 3")
      yield* Effect.all([job.resize(2), job.resize(1)], { concurrency: 2 })
      expect(yield* attemptsOf(job)).toEqual(["3 resized", "2 resized", "1 null"])
    })
  )
})

describe("a request", () => {
  it.scoped("has its own success and failure, and the caller's trace", () =>
    Effect.gen(function* () {
      const job = yield* start(serve())
      expect(yield* job.call(new Halve({ n: 8n }))).toBe(4n)
      expect(yield* Effect.flip(job.call(new Halve({ n: 7n })))).toStrictEqual(new Odd({ n: 7n }))

      class Trace extends Schema.TaggedRequest<Trace>()("Trace", {
        payload: {},
        success: Schema.String,
        failure: Schema.Never
      }) {}
      const traceId = Effect.map(Effect.orDie(Effect.currentSpan), (span) => span.traceId)
      const traced = yield* start(Effect.flatMap(Inbox, (inbox) => inbox.serve(Trace, { Trace: () => traceId })))
      const [theirs, ours] = yield* Effect.withSpan(Effect.all([traced.call(new Trace()), traceId]), "request")
      expect(theirs).toBe(ours)
    })
  )

  it.scoped("waits, in order, while no rank has room", () =>
    Effect.gen(function* () {
      const job = yield* start(serve({ concurrency: 2 }), { worldSize: 2 })
      yield* TestClock.adjust(0)
      const calls = Array.from({ length: 9 }, () => timed(job.call(new Work({ millis: 100 }))))
      const answers = yield* within(300, Effect.all(calls, { concurrency: "unbounded" }))
      expect(answers.map(([, at]) => at)).toEqual([100, 100, 100, 100, 200, 200, 200, 200, 300])
      expect(answers.slice(0, 4).map(([{ rank }]) => rank)).toEqual([0, 1, 0, 1])
    })
  )

  it.scoped("frees its rank when its caller is interrupted", () =>
    Effect.gen(function* () {
      const job = yield* start(serve())
      const hung = Effect.timeoutOption(job.call(new Work({ millis: 0, fault: "hang" })), 100)
      const all = Effect.all([hung, hung, Effect.delay(timed(job.call(new Halve({ n: 2n }))), 1)], { concurrency: 3 })
      expect((yield* within(100, all))[2]).toEqual([1n, 100])
    })
  )

  it.scoped("fails with the root cause when its rank is lost, and a retry is answered", () =>
    Effect.gen(function* () {
      const job = yield* start(serve(), { worldSize: 2, restart: 1 })
      const bystander = job.call(new Work({ millis: 1000 }))
      const calls = [bystander, Effect.delay(job.call(new Work({ millis: 0, fault: "throw" })), 10)]
      for (const error of yield* within(10, Effect.all(calls.map(Effect.flip), { concurrency: 2 }))) {
        expect(error).toMatchObject({ summary: "RangeError: a poisoned request", ranks: [1] })
      }
      expect(yield* within(1000, bystander)).toMatchObject({ attempt: 1 })
    })
  )

  it.scoped("gets the root cause also where the worker's failure interrupts its handler first", () =>
    Effect.gen(function* () {
      const job = yield* start(Effect.raceFirst(serve(), Effect.delay(Effect.fail("the cause"), 10)))
      const error = yield* within(10, Effect.flip(job.call(new Work({ millis: 1000 }))))
      expect(error).toMatchObject({ expected: true, error: "the cause" })
    })
  )

  it.scoped("is told when its rank stops serving and runs on", () =>
    Effect.gen(function* () {
      const job = yield* start(Effect.zipRight(Effect.timeoutOption(serve(), 10), Effect.never))
      expect(yield* within(2000, Effect.flip(job.call(new Work({ millis: 5000 }))))).toMatchObject({
        reason: "Interrupted"
      })
    })
  )

  it.scoped("that cannot be served fails alone", () =>
    Effect.gen(function* () {
      const fields = { success: Schema.Int, failure: Schema.Never }
      class Length extends Schema.TaggedRequest<Length>()("Length", { payload: { text: Schema.String }, ...fields }) {}
      class Other extends Schema.TaggedRequest<Other>()("Length", { payload: { text: Schema.Number }, ...fields }) {}
      const handlers = { Length: ({ text }) => Effect.succeed(text.length / 2) }
      const job = yield* start(Effect.flatMap(Inbox, (inbox) => inbox.serve(Length, handlers)))
      const refusal = (request) =>
        Effect.map(Effect.flip(job.call(request)), (error) => `${error.reason}: ${error.message}`)
      expect(yield* refusal(new Halve({ n: 2n }))).toMatch(/^Unknown: .*Halve.*They serve Length/)
      expect(yield* refusal(new Length({ text: "x".repeat(maxPayloadBytes) }))).toMatch(/^Encoding: .*the limit is/)
      expect(yield* refusal(new Other({ text: 1 }))).toMatch(/^Encoding: .*Expected string/s)
      expect(yield* refusal(new Length({ text: "odd" }))).toMatch(/^Encoding: .*Expected an integer/s)
      expect(yield* job.call(new Length({ text: "even" }))).toBe(2)
    })
  )

  it.scoped("that no rank ever serves is warned of, once", () =>
    Effect.gen(function* () {
      const logs: Array<unknown> = []
      const job = yield* start(Effect.never)
      const call = Effect.provide(
        job.call(new Halve({ n: 2n })),
        Logger.replace(
          Logger.defaultLogger,
          Logger.make(({ message }) => logs.push(message))
        )
      )
      yield* Effect.forkAll([call, call])
      yield* TestClock.adjust("10 minutes")
      expect(logs).toEqual([[expect.stringContaining("no rank is serving its Inbox")]])
    })
  )

  it.scoped("counts as progress, and so does the wait for one", () =>
    Effect.gen(function* () {
      const job = yield* start(
        Effect.flatMap(Inbox, (inbox) =>
          inbox.serve(Halve, { Halve: ({ n }) => (n ? Effect.delay(Effect.succeed(n), 900) : Effect.never) })
        ),
        { worldSize: 2, progressTimeout: 1000 }
      )
      yield* TestClock.adjust(5500)
      yield* within(4500, Effect.repeatN(job.call(new Halve({ n: 1n })), 4))
      const error = yield* within(1000, Effect.flip(job.call(new Halve({ n: 0n }))))
      expect(error).toMatchObject({ _tag: "WorkerHealthCheckTimeoutError", check: "progress", ranks: [1] })
    })
  )
})

describe.each(["restart", "one-for-one"] as const)("a stop, with recovery %s", (recovery) => {
  it.scoped("answers the requests that were made before it, and refuses later ones", () =>
    Effect.gen(function* () {
      const job = yield* start(serve(), { worldSize: 2, recovery })
      const calls = yield* Effect.forkAll(Array.from({ length: 5 }, () => job.call(new Work({ millis: 1000 }))))
      yield* TestClock.adjust(10)
      const stopped = yield* Effect.fork(timed(job.stop))
      yield* TestClock.adjust(10)
      expect(yield* Effect.flip(job.call(new Halve({ n: 2n })))).toMatchObject({ reason: "Stopped" })
      expect(yield* within(2980, Fiber.join(calls))).toHaveLength(5)
      expect(yield* Fiber.join(stopped)).toEqual([undefined, 3000])
      expect((yield* Effect.flip(job.await)).message).toBe("the job was stopped by the application")
    })
  )

  it.effect("lets each rank drain at its own pace, and waits for no rank that does not look", () =>
    Effect.gen(function* () {
      const drained: Array<unknown> = []
      const worker = Effect.gen(function* () {
        const [{ rank }, inbox] = yield* Effect.all([Collective, Inbox])
        if (rank === 2) yield* Effect.never
        while (!(yield* inbox.isStopping)) yield* Effect.sleep(rank === 0 ? 70 : 500)
        drained.push(yield* timed(inbox.stopping))
      })
      const requests = {
        requested: Effect.as(Effect.sleep(1200), "SIGTERM"),
        hurried: Effect.never,
        forwarded: Stream.empty
      }
      const job = Effect.provideService(launch(worker, { worldSize: 3, recovery }), Shutdown, requests)
      expect(yield* within(1500, Effect.flip(job))).toMatchObject({ _tag: "JobInterruptedError", signal: "SIGTERM" })
      expect(drained).toEqual([
        ["stop", 1260],
        ["stop", 1500]
      ])
    })
  )

  it.scoped("ends a drain at the grace period, and no sooner for a rank that fails in its own", () =>
    Effect.gen(function* () {
      const worker = Effect.gen(function* () {
        if ((yield* Collective).rank === 0) return yield* serve()
        yield* Effect.zipRight((yield* Inbox).stopping, Effect.fail("while draining"))
      })
      const job = yield* start(worker, { worldSize: 2, recovery, shutdownTimeout: 5000 })
      const call = yield* Effect.fork(timed(Effect.flip(job.call(new Work({ millis: 0, fault: "hang" })))))
      yield* TestClock.adjust(0)
      yield* within(5000, job.stop)
      expect(yield* Fiber.join(call)).toMatchObject([{ reason: "Interrupted" }, 5000])
    }).pipe(Effect.provide(Logger.remove(Logger.defaultLogger)))
  )
})
