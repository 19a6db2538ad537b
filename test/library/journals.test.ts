import { readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Cause, Effect, Exit, Fiber, Layer, Logger, Metric, Stream, TestClock } from "effect"
import {
  Collective,
  FiberWorkerGroup,
  FileJournal,
  FixedDevices,
  type JobEvent,
  Journal,
  LocalRendezvous,
  launch,
  MemoryJournal,
  Monitor,
  RuleWatchdog,
  supervise
} from "effect-regroup"
import { openRun } from "../../src/programs/views/run.js"
import { workspace } from "../support/job.js"

const ownJournal = (events: Array<JobEvent> = []) =>
  Layer.succeed(Journal, {
    runId: "own",
    firstAttempt: 0,
    record: (event) => Effect.sync(() => void events.push(event)),
    events: Stream.empty
  })

const attemptsOf = (events: ReadonlyArray<JobEvent>, tag: JobEvent["_tag"]) =>
  events.filter(({ _tag }) => _tag === tag).map(({ attempt }) => attempt)

const failsOnce = Effect.flatMap(Collective, ({ attempt }) =>
  attempt === 0 ? Effect.fail("the first attempt") : Effect.succeed(attempt)
)

/** Reports a step each second. */
const trains = (steps: number) =>
  Effect.gen(function* () {
    for (let step = 1; step <= steps; step++) yield* Effect.delay((yield* Monitor).report({}, { step }), "1 second")
    return "trained"
  })

describe("launches that share a journal", () => {
  it.effect("get its next numbers, while each job's workers and observer count from 0", () =>
    Effect.gen(function* () {
      const [recorded, observed] = [[], []]
      const observe = Stream.runForEach((entry) => Effect.sync(() => observed.push(entry)))
      const job = launch(failsOnce, { restart: 1, observe })
      expect(yield* Effect.provide(Effect.all([job, job]), ownJournal(recorded))).toEqual([[1], [1]])
      expect(attemptsOf(recorded, "AttemptStarted")).toEqual([0, 1, 2, 3])
      expect(attemptsOf(recorded, "RankFailed")).toEqual([0, 2])
      expect(attemptsOf(observed, "AttemptStarted")).toEqual([0, 1, 0, 1])
    })
  )

  const resultIn = (directory: string) => JSON.parse(readFileSync(join(directory, "result.json"), "utf8"))

  it.effect("are all in result.json, one after another", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const failing = Effect.ignore(launch(Effect.fail("no"), { worldSize: 2, restart: 1 }))
      yield* Effect.provide(
        Effect.andThen(failing, launch(Effect.void, { worldSize: 3 })),
        FileJournal.layer({ directory })
      )
      expect(resultIn(directory)).toMatchObject({
        status: "succeeded",
        attempts: [
          { attempt: 0, worldSize: 2, outcome: "failed" },
          { attempt: 1, worldSize: 2, outcome: "failed" },
          { attempt: 2, worldSize: 3, outcome: "succeeded" }
        ]
      })
    })
  )

  it.effect("do not end one another when they overlap, in result.json or in the status", () =>
    Effect.gen(function* () {
      const directory = workspace()
      yield* Effect.gen(function* () {
        const long = yield* Effect.fork(launch(trains(12)))
        yield* TestClock.adjust("6 seconds")
        const short = yield* Effect.fork(launch(trains(2), { worldSize: 2 }))
        yield* TestClock.adjust("4 seconds")
        yield* Fiber.join(short)
        const running = { status: "running", attempts: [{ outcome: null, endedAt: null }, { outcome: "succeeded" }] }
        expect(resultIn(directory)).toMatchObject(running)
        const status = yield* yield* openRun(directory)
        expect(status).toMatchObject({ result: running, supervisor: "alive", activity: "training" })
        expect([...status.warnings.keys()]).toEqual([])
        yield* TestClock.adjust("2 seconds")
        yield* Fiber.join(long)
      }).pipe(Effect.provide(FileJournal.layer({ directory })))

      const at = (seconds: number) => new Date(1000 * seconds).toISOString()
      expect(resultIn(directory)).toMatchObject({
        status: "succeeded",
        attempts: [
          { attempt: 0, worldSize: 1, outcome: "succeeded", startedAt: at(0), endedAt: at(12) },
          { attempt: 1, worldSize: 2, outcome: "succeeded", startedAt: at(6), endedAt: at(8) }
        ]
      })
      expect((yield* yield* openRun(directory)).goodput).toMatchObject({ wall: 12_000, parts: { training: 12_000 } })
    })
  )

  it.effect("include one that a worker launches", () =>
    Effect.gen(function* () {
      const recorded = []
      yield* Effect.provide(
        launch(Effect.andThen(launch(Effect.void), failsOnce), { restart: 1 }),
        ownJournal(recorded)
      )
      expect(attemptsOf(recorded, "AttemptStarted")).toEqual([0, 1, 2, 3])
      expect(attemptsOf(recorded, "AttemptEnded")).toEqual([1, 0, 3, 2])
    })
  )
})

describe("metrics count each attempt once", () => {
  const passingOn = Layer.effect(
    Journal,
    Effect.map(Journal, (inner) => ({ ...inner, record: (event) => inner.record({ ...event }) }))
  ).pipe(Layer.provide(MemoryJournal.layer()))

  const worker = Effect.zipRight(
    Effect.flatMap(Monitor, ({ report }) => report({}, { step: 7 })),
    failsOnce
  )
  const launched = launch(worker, { restart: 1 })
  const supervised = Effect.provide(
    Effect.andThen(Effect.ignore(supervise()), supervise()),
    Layer.mergeAll(FiberWorkerGroup.layer(worker), RuleWatchdog.layer(), LocalRendezvous.layer(), FixedDevices.layer(1))
  )

  it.effect.each([
    ["no journal", launched],
    ["a MemoryJournal", Effect.provide(launched, MemoryJournal.layer())],
    ["a journal of one's own", Effect.provide(launched, ownJournal())],
    ["one that passes events on to a MemoryJournal", Effect.provide(launched, passingOn)],
    ["supervise", Effect.provide(supervised, MemoryJournal.layer())]
  ] as const)("with %s", ([name, job]) =>
    Effect.gen(function* () {
      yield* Effect.tagMetrics(job, "case", name)
      const own = (yield* Metric.snapshot).filter(({ metricKey }) => metricKey.tags.some(({ value }) => value === name))
      const values = own.map(({ metricKey, metricState }) => [metricKey.name, metricState.count ?? metricState.value])
      expect(Object.fromEntries(values)).toMatchObject({
        regroup_attempts_total: 2,
        regroup_failures_total: 1,
        regroup_step: 7
      })
    })
  )
})

describe("a defect in observe", () => {
  const dyingAt = (when: (entry: JobEvent) => boolean, worker: Effect.Effect<unknown, never, Monitor>) =>
    Effect.gen(function* () {
      const logged = []
      const logger = Logger.make(({ cause, message }) => void logged.push(`${message}: ${Cause.squash(cause)}`))
      const observe = Stream.runForEach((entry: JobEvent) => (when(entry) ? Effect.die("a bug") : Effect.void))
      const job = yield* launch(worker, { observe, restart: 3 }).pipe(
        Effect.exit,
        Effect.zip(TestClock.currentTimeMillis),
        Effect.provide(Logger.replace(Logger.defaultLogger, logger)),
        Effect.fork
      )
      yield* TestClock.adjust("1 minute")
      const [exit, at] = yield* Fiber.join(job)
      return { exit, at, logged }
    })

  it.effect("is logged, and ends the job at once, with its finalizers", () =>
    Effect.gen(function* () {
      let finalized = false
      const worker = Effect.ensuring(
        trains(10),
        Effect.delay(
          Effect.sync(() => (finalized = true)),
          500
        )
      )
      const { at, exit, logged } = yield* dyingAt(({ step }) => step === 2, worker)
      expect([...Cause.defects(exit.cause)]).toEqual(["a bug"])
      expect({ at, finalized }).toEqual({ at: 2500, finalized: true })
      expect(logged).toEqual(["observe failed, so the job is being stopped: a bug"])
    })
  )

  it.effect.each(["AttemptDecided", "JobEnded"])("is logged, and costs no finished work, at %s", (tag) =>
    Effect.gen(function* () {
      const { exit, logged } = yield* dyingAt(({ _tag }) => _tag === tag, trains(2))
      expect(exit).toEqual(Exit.succeed(["trained"]))
      expect(logged).toEqual(["observe failed, after the job's work was over: a bug"])
    })
  )
})
