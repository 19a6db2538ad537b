import { describe, expect, it } from "@effect/vitest"
import { Clock, Effect, Fiber, Layer, Option, Schedule, TestClock } from "effect"
import {
  Checkpoints,
  Collective,
  Devices,
  HostedRendezvous,
  launch,
  Monitor,
  start,
  WorkerGroup,
  WorkerGroupStartupFailedError,
  WorkerHealthCheckFailedError
} from "effect-regroup"
import { Faults } from "effect-regroup/testing"
import { serve, Work } from "./requests.js"
import { attemptsOf, within } from "./support.js"

const recovery = "one-for-one"

/** A worker that notes each start and end, as `rank@time`. */
const noting = <A, E, R>(body: (group: Collective["Type"]) => Effect.Effect<A, E, R>) => {
  const notes = { starts: [] as Array<string>, ends: [] as Array<string> }
  const worker = Effect.gen(function* () {
    const group = yield* Collective
    const note = (list: Array<string>) => Effect.map(Clock.currentTimeMillis, (at) => list.push(`${group.rank}@${at}`))
    yield* Effect.acquireRelease(note(notes.starts), () => note(notes.ends))
    return yield* body(group)
  })
  return { worker, ...notes }
}

const failAfter = (millis: number) => Effect.delay(Effect.fail("broken"), millis)

describe("one-for-one recovery", () => {
  it.scoped("runs only the failed rank again, after its own pause, and keeps every result", () =>
    Effect.gen(function* () {
      const { starts, worker } = noting(({ attempt, rank }) =>
        rank === 1 && attempt < 2
          ? failAfter(100)
          : Effect.as(Effect.sleep(rank === 0 ? 50 : 3000), `${rank} of ${attempt}`)
      )
      const job = yield* start(worker, { worldSize: 3, recovery, restart: Schedule.spaced(1000) })
      expect(yield* within(5200, job.await)).toEqual(["0 of 0", "1 of 2", "2 of 0"])
      expect(starts).toEqual(["0@0", "1@0", "2@0", "1@1100", "1@2200"])
      const failed = "3 UserExceptionWithTraceback 1"
      expect(yield* attemptsOf(job)).toEqual([failed, failed, "3 succeeded"])
      expect((yield* job.status).attempts.flatMap(({ casualties }) => casualties)).toEqual([])
    })
  )

  it.effect("charges each of two failures at one instant, and stops all when the budget is spent", () =>
    Effect.gen(function* () {
      const { ends, starts, worker } = noting(({ attempt, rank }) =>
        rank < 2 && attempt === 0 ? failAfter(100) : Effect.sleep(500)
      )
      yield* within(600, launch(worker, { worldSize: 3, recovery, restart: 2 }))
      expect(starts.slice(3).sort()).toEqual(["0@100", "1@100"])
      ends.length = 0
      const error = yield* within(100, Effect.flip(launch(worker, { worldSize: 3, recovery, restart: 1 })))
      expect(error.error).toBe("broken")
      expect(ends).toContain("2@700")
    })
  )

  it.effect.each([
    ["progressTimeout", { progressTimeout: 1000 }, Effect.never, []],
    ["healthCheckTimeout", { healthCheckTimeout: 1000 }, Effect.never, [Faults.freeze({ rank: 0 })]],
    ["startupTimeout", { startupTimeout: 1000 }, Effect.never, [Faults.slowStart({ rank: 0 }, "1 hour")]],
    ["a section's timeout", {}, Effect.flatMap(Monitor, (m) => m.section("load", { timeout: 1000 })(Effect.never)), []]
  ] as const)("keeps %s for one rank while another fails again and again", ([, options, stuck, faults]) =>
    Effect.gen(function* () {
      const { starts, worker } = noting(({ attempt, rank }) =>
        rank === 1 ? failAfter(300) : attempt === 0 ? stuck : Effect.never
      )
      const job = launch(worker, { worldSize: 2, recovery, restart: -1, ...options })
      yield* Effect.fork(Effect.provide(job, Faults.layer(...faults)))
      yield* TestClock.adjust(1100)
      expect(starts.filter((start) => start.startsWith("0@")).at(-1)).toBe("0@1000")
    })
  )

  it.scoped("watches and serves with the others while one is slow to stop", () =>
    Effect.gen(function* () {
      const slow = Faults.layer(Faults.slowStop({ rank: 0 }, 20_000), Faults.slowStart({ rank: 1 }, 1))
      const job = yield* Effect.provide(start(serve({ timeout: 100 }), { worldSize: 2, recovery, restart: -1 }), slow)
      // Closing the scope waits for the slow rank, even if an expectation fails.
      yield* Effect.addFinalizer(() => TestClock.adjust(20_000))
      yield* TestClock.adjust(1)
      const hang = Effect.flip(job.call(new Work({ millis: 0, fault: "hang" })))
      expect(yield* within(100, hang)).toMatchObject({ _tag: "SectionTimeoutError", ranks: [0] })
      expect(yield* within(100, hang)).toMatchObject({ _tag: "SectionTimeoutError", ranks: [1] })
      expect(yield* within(50, job.call(new Work({ millis: 50 })))).toMatchObject({ rank: 1, attempt: 2 })
    })
  )

  it.scoped("fails only the lost rank's requests", () =>
    Effect.gen(function* () {
      const crash = Faults.layer(Faults.crash({ rank: 0, after: 500 }))
      const crashing = yield* Effect.provide(
        start(serve(), { worldSize: 2, recovery, restart: Schedule.spaced(5000) }),
        crash
      )
      const causes: Array<unknown> = []
      const call = crashing.call(new Work({ millis: 1000 })).pipe(
        Effect.tapError((error) => Effect.sync(() => causes.push(error))),
        Effect.retry({ times: 1 })
      )
      const answers = yield* within(2000, Effect.all([call, call], { concurrency: 2 }))
      expect(answers).toMatchObject(Array(2).fill({ rank: 1, attempt: 0 }))
      expect(causes).toMatchObject([{ _tag: "WorkerExitedError", signal: "SIGKILL", ranks: [0] }])
    })
  )

  it.scoped("resizes around the ranks that stay, and drains those that go", () =>
    Effect.gen(function* () {
      const sizes: Array<number> = []
      const { ends, starts, worker } = noting((group) => Effect.tap(serve(), () => sizes.push(group.worldSize)))
      const job = yield* start(worker, { recovery })
      yield* within(0, job.resize(3))
      const work = job.call(new Work({ millis: 1000 }))
      const calls = yield* Effect.forkAll([work, work, work, work])
      yield* TestClock.adjust(100)
      expect(yield* within(900, Effect.zipRight(job.resize(1), Clock.currentTimeMillis))).toBe(1000)
      yield* within(0, job.resize(2))
      expect(yield* within(1000, Fiber.join(calls))).toHaveLength(4)
      expect([starts, ends.sort()]).toEqual([
        ["0@0", "1@0", "2@0", "1@1000"],
        ["1@1000", "2@1000"]
      ])
      expect(yield* attemptsOf(job)).toEqual(["1 resized", "3 resized", "1 resized", "2 null"])
      yield* job.stop
      expect(sizes.slice(2)).toEqual([2, 2])
    })
  )

  it.scoped("ends when a resize leaves only ranks that have finished", () =>
    Effect.gen(function* () {
      const job = yield* start(
        Effect.flatMap(Collective, ({ rank }) => (rank ? Effect.never : Effect.succeed("done"))),
        { worldSize: 2, recovery }
      )
      yield* TestClock.adjust(1)
      yield* within(0, Effect.ignore(job.resize(1)))
      expect(yield* within(0, job.await)).toEqual(["done"])
    })
  )

  it.scoped("tries a failed device check or start again, without disturbing the others", () =>
    Effect.gen(function* () {
      let [checks, launches] = [0, 0]
      const unfit = new WorkerHealthCheckFailedError({ ranks: [], host: "h", check: "gpu", failure: "ECC" })
      const devices = Layer.effect(
        Devices,
        Effect.map(Devices, (base) => ({
          ...base,
          check: Effect.suspend(() => (++checks === 2 ? unfit : Effect.void))
        }))
      )
      const workerGroup = Layer.effect(
        WorkerGroup,
        Effect.map(WorkerGroup, (base) => ({
          start: (...args) =>
            ++launches === 3 ? new WorkerGroupStartupFailedError({ ranks: [], cause: "no room" }) : base.start(...args)
        }))
      )
      const { starts, worker } = noting(({ attempt, rank }) =>
        rank === 1 && attempt === 0 ? failAfter(100) : Effect.sleep(5000)
      )
      const job = yield* start(worker, { worldSize: 2, recovery, devices, workerGroup, restart: Schedule.spaced(1000) })
      yield* within(8100, job.await)
      expect(starts).toEqual(["0@0", "1@0", "1@3100"])
      expect(yield* attemptsOf(job)).toEqual([
        "2 UserExceptionWithTraceback 1",
        "2 WorkerHealthCheckFailedError ",
        "2 WorkerGroupStartupFailedError ",
        "2 succeeded"
      ])
    })
  )

  it.scoped("fails a save that is open at a loss, at no cost, and stops each rank at its own next shouldStop", () =>
    Effect.gen(function* () {
      const { starts, worker } = noting(({ attempt, rank }) =>
        Effect.gen(function* () {
          const checkpoints = yield* Checkpoints
          const from = Option.getOrUndefined(yield* checkpoints.latest)?.step ?? 0
          if (rank === 1 && attempt === 0) yield* failAfter(250)
          for (let step = from + 1; !(yield* checkpoints.shouldStop); step++) {
            if (rank === 0)
              yield* checkpoints.save({ step, ranks: [0] }, (folder) => Effect.delay(folder.write("a", "b"), 100))
            else yield* Effect.sleep(1000)
          }
        })
      )
      const job = yield* start(worker, { worldSize: 2, recovery, restart: 1 })
      yield* TestClock.adjust(950)
      yield* within(300, job.stop)
      expect(starts).toEqual(["0@0", "1@0", "1@250", "0@300"])
      expect(yield* job.status).toMatchObject({ status: "interrupted", checkpoint: { step: 9 }, warnings: [] })
    })
  )

  it.effect("says that it is for one node", () =>
    Effect.gen(function* () {
      const rendezvous = HostedRendezvous.layer({
        jobId: "j",
        nodes: { min: 2, max: 2 },
        endpoint: { host: "127.0.0.1", port: 1 }
      })
      expect((yield* Effect.flip(launch(Effect.void, { recovery, rendezvous }))).message).toContain("is for one node")
    })
  )
})
