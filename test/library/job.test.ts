/** What `launch` has in common with the command, because both build the same job. */
import { existsSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Cause, Deferred, Effect, Fiber, Logger, Schema, Stream, TestClock } from "effect"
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

  it.live("gives each rank's last result of the attempt that succeeded", () =>
    Effect.gen(function* () {
      const source = `
import array, dataclasses, os, pathlib, regroup
rank, first = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
if first or rank < 2:
    regroup.result("early")
regroup.barrier()
if first:
    raise ValueError("bad batch")
Run = dataclasses.make_dataclass("Run", ["losses", "seed", "path"])
if rank == 0:
    regroup.result({1: Run((array.array("d", [0.5, float("nan")]), -float("inf")), 2**63 + 1, pathlib.Path("é"))})
`
      const run = { losses: [[0.5, Number.NaN], -Infinity], seed: 2n ** 63n + 1n, path: "é" }
      expect(yield* launch(script(source), { worldSize: 3, restart: 1 })).toEqual([{ 1: run }, "early", undefined])
    })
  )

  it.live("decodes a result with the Schema, and refuses one that cannot be sent, at the call", () =>
    Effect.gen(function* () {
      const giving = (value: string) =>
        launch(script(`import regroup; regroup.result(${value})`), { success: Schema.Date })
      expect(yield* giving("'2026-01-02'")).toEqual([new Date("2026-01-02")])
      for (const [value, words] of [
        ["3", "does not fit the success Schema"],
        ["{'a': [0, object()]}", "TypeError: the result['a'][1] has the type object"],
        ["'x' * 2**24", "the limit is 16777216"],
        ["(lambda a: a.append(a) or a)([])", "holds itself"]
      ])
        expect((yield* Effect.flip(giving(value))).message).toContain(words)
    })
  )

  const late = "import os, time, regroup\nregroup.report(step=1)\n"
  it.live.each([
    [
      "collectiveTimeout",
      `${late}os.environ['RANK'] == '1' and time.sleep(600)\nregroup.barrier()`,
      "CollectiveTimeoutError"
    ],
    ["progressTimeout", `${late}os.environ['RANK'] == '1' and time.sleep(600)`, "WorkerHealthCheckTimeoutError"]
  ])("keeps %s, and the error has the stack", ([option, source, _tag]) =>
    Effect.gen(function* () {
      const error = yield* Effect.flip(launch(script(source), { worldSize: 2, [option]: "1s" }))
      expect([error._tag, error.ranks, error.stacks[0].ranks]).toEqual([_tag, [1], [1]])
      expect(Cause.pretty(Cause.fail(error))).toContain('train.py", line 3')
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
