/** What `launch` has in common with the command, because both build the same job. */
import { existsSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Deferred, Effect, Fiber, Logger, Stream, TestClock } from "effect"
import { Checkpoints, Collective, launch } from "effect-regroup"
import { readResult, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"

const collect = (entries: Array<unknown>) => Stream.runForEach((entry) => Effect.sync(() => entries.push(entry)))

describe.skipIf(lacks("python"))("launch({ python })", () => {
  const script = (source: string, env = {}) => ({
    python: "train.py",
    cwd: workspace({ "train.py": source }),
    env: { PYTHON_EXEC: python, ...env }
  })
  const crashesOnce = `
import os, sys
if os.environ["RANK"] == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise ValueError("bad batch")
print("done", *sys.argv[1:])
`
  const starts = (events) => events.filter(({ _tag, rank }) => _tag === "RankStarted" && rank === 1)

  it.live("names the exception, restarts warm, and keeps a run folder", () =>
    Effect.gen(function* () {
      const [worker, events] = [{ ...script(crashesOnce), args: ["a b"] }, []]
      const runDir = join(worker.cwd, "run")
      const results = yield* launch(worker, { worldSize: 2, restart: 1, runDir, observe: collect(events) })
      expect(results).toEqual([undefined, undefined])
      expect(starts(events)).toMatchObject([{ warm: false }, { warm: true }])
      expect(events.find(({ _tag }) => _tag === "AttemptDecided").verdict.outcome.error).toMatchObject({
        _tag: "UserExceptionWithTraceback",
        ranks: [1],
        summary: "ValueError: bad batch"
      })
      expect(readResult(runDir)).toMatchObject({ status: "succeeded", attempts: [{}, {}] })
      expect(readFileSync(join(runDir, "attempt_1/1/stdout.log"), "utf8")).toBe("done a b\n")
    })
  )

  it.live("restarts cold with warm: off", () =>
    Effect.gen(function* () {
      const events = []
      yield* launch(script(crashesOnce), { worldSize: 2, restart: 1, warm: "off", observe: collect(events) })
      expect(starts(events)).toMatchObject([{ warm: false }, { warm: false }])
    })
  )

  it.live("keeps a deadline on output", () =>
    Effect.map(Effect.flip(launch(script("import time; time.sleep(600)"), { outputTimeout: "300ms" })), (error) =>
      expect(error).toMatchObject({ _tag: "WorkerHealthCheckTimeoutError", check: "output" })
    )
  )

  it.live("names a script or an interpreter that is not there", () =>
    Effect.gen(function* () {
      for (const [worker, cause] of [
        [{ python: "no-such.py" }, /no Python script at .*no-such.py/],
        [script("", { PYTHON_EXEC: "/no/python" }), /PYTHON_EXEC names \/no\/python/]
      ] as const) {
        const error = yield* Effect.flip(launch(worker))
        expect(error).toMatchObject({ _tag: "WorkerGroupStartupFailedError", cause: expect.stringMatching(cause) })
      }
    })
  )
})

it.live("does not restart after a fatal exit code", () =>
  Effect.gen(function* () {
    const worker = { command: "sh", args: ["-c", "exit $((41 + TORCHELASTIC_RESTART_COUNT))"] }
    expect(yield* Effect.flip(launch(worker, { restart: 5, fatalExitCodes: [42] }))).toMatchObject({ code: 42 })
  })
)

it.live("runs a device check before the workers", () =>
  Effect.map(Effect.flip(launch(Effect.die("it ran"), { deviceCheck: "echo too hot; exit 3" })), (error) =>
    expect(error).toMatchObject({ _tag: "WorkerHealthCheckFailedError", failure: expect.stringContaining("too hot") })
  )
)

it.effect("counts restarts within a window, and pauses between quick failures", () =>
  Effect.gen(function* () {
    const failsUntil = (last: number) =>
      Effect.flatMap(Collective, ({ attempt }) => (attempt < last ? Effect.fail("x") : Effect.succeed(attempt)))
    const events = []
    const windowed = launch(Effect.delay(failsUntil(3), "2 minutes"), { restart: 1, restartWindow: "1 minute" })
    const paused = launch(failsUntil(2), { restart: 2, restartBackoff: "1 second", observe: collect(events) })
    const jobs = yield* Effect.fork(Effect.all([windowed, paused], { concurrency: 2 }))
    yield* TestClock.adjust("10 minutes")
    expect(yield* Fiber.join(jobs)).toEqual([[3], [2]])
    expect(events.filter(({ _tag }) => _tag === "AttemptStarted").map(({ at }) => at > 0)).toEqual([false, false, true])
  })
)

describe("runDir", () => {
  it.live("holds the checkpoints of fibers, and is resumed", () =>
    Effect.gen(function* () {
      const runDir = join(workspace(), "run")
      const worker = Effect.flatMap(Checkpoints, ({ save }) => save({ step: 1 }, () => Effect.void))
      yield* launch(worker, { runDir })
      expect(existsSync(join(runDir, "checkpoints"))).toBe(true)
      expect(
        yield* launch(
          Effect.map(Collective, ({ attempt }) => attempt),
          { runDir }
        )
      ).toEqual([1])
    })
  )

  it.live("does not keep warnings from the logger", () =>
    Effect.gen(function* () {
      const warned = yield* Deferred.make<string>()
      const logger = Logger.make(({ message }) => Deferred.unsafeDone(warned, Effect.succeed(String(message))))
      const worker = Effect.flatMap(Collective, ({ barrier, rank }) =>
        Effect.zipRight(rank ? warned : Effect.void, barrier)
      )
      const job = launch(worker, { worldSize: 2, hangWarn: 20, runDir: join(workspace(), "run") })
      yield* Effect.provide(job, Logger.replace(Logger.defaultLogger, logger))
      expect(yield* warned).toContain("rank 1 has not reached barrier")
    })
  )

  it.live("fails the start if it cannot be used", () =>
    Effect.map(Effect.flip(launch(Effect.void, { runDir: join(workspace({ file: "" }), "file") })), (error) =>
      expect(error).toMatchObject({ _tag: "WorkerGroupStartupFailedError", cause: expect.stringContaining("file") })
    )
  )
})

it.live("serves metrics while the job runs", () =>
  Effect.gen(function* () {
    const url = yield* Deferred.make<string>()
    const observe = Stream.runForEach((entry) =>
      entry.topic === "metrics" ? Deferred.succeed(url, entry.message.split(" ").at(-1)) : Effect.void
    )
    const worker = Effect.flatMap(url, (url) => Effect.promise(async () => (await fetch(url)).text()))
    expect(yield* launch(worker, { metricsPort: 0, observe })).toEqual([expect.stringContaining("regroup_")])
  })
)
