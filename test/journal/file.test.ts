import {
  appendFileSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
  symlinkSync,
  utimesSync,
  writeFileSync
} from "node:fs"
import { hostname } from "node:os"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Chunk, Context, Effect, Fiber, Layer, Stream } from "effect"
import { JobInterruptedError } from "../../src/errors/job.js"
import * as FileJournal from "../../src/layers/journal/FileJournal.js"
import { openJournal, type ReadOptions } from "../../src/layers/journal/read.js"
import { findRun } from "../../src/layers/journal/runs.js"
import { Journal } from "../../src/services/Journal.js"
import { readEvents, readResult, workspace } from "../support/job.js"
import { ended, eventually, failed, open, raised, started, succeeded } from "./support.js"

const read = (directory: string, options?: ReadOptions) =>
  Effect.map(Effect.flatMap(openJournal(directory, options), Stream.runCollect), Chunk.toArray)
const ownFile = (directory: string) => join(directory, "events", `${hostname()}.jsonl`)
const refusalOf = (directory: string, job?: string) =>
  Effect.map(Effect.flip(Effect.scoped(open({ directory, job }))), (error) => error.message)

describe("FileJournal", () => {
  it.scopedLive("has the verdict in result.json without waiting for teardown, and the exit code at the end", () =>
    Effect.gen(function* () {
      const directory = join(workspace(), "new", "run")
      const { record } = yield* open({ directory, runId: "r" })
      yield* record(
        started(0),
        { _tag: "RankStarted", attempt: 0, rank: 0, warm: true },
        { _tag: "RankFailed", attempt: 0, rank: 1, host: "a", summary: "ValueError: bad batch" },
        failed(0)
      )
      yield* eventually(() => expect(readResult(directory).attempts[0].outcome).toBe("failed"))
      expect(readResult(directory)).toMatchObject({
        version: 1,
        runId: "r",
        status: "running",
        exitCode: null,
        attempts: [
          {
            attempt: 0,
            worldSize: 2,
            warm: true,
            endedAt: null,
            failure: { _tag: "UserExceptionWithTraceback", ranks: [1], message: raised(1).message, host: "a" },
            casualties: [0],
            reporters: [{ rank: 1, host: "a" }]
          }
        ]
      })
      const error = new JobInterruptedError({ ranks: [], signal: "SIGTERM" })
      yield* record(ended(0), started(1), { _tag: "JobEnded", status: "interrupted", error })
      const result = readResult(directory)
      expect(result).toMatchObject({ status: "interrupted", exitCode: 143 })
      expect(result.attempts[1]).toMatchObject({ failure: null, outcome: "interrupted", endedAt: expect.any(String) })
      expect(readEvents(directory)[1]).toEqual({ ...started(0), version: 1, at: expect.any(Number) })
    })
  )

  it.scopedLive("records why the command refused its input, with the status that it exits with", () =>
    Effect.gen(function* () {
      const directory = workspace()
      yield* (yield* open({ directory })).record({ _tag: "JobEnded", status: "failed", refusal: "bad table" })
      expect(readResult(directory)).toMatchObject({ exitCode: 2, failure: { ranks: [], message: "bad table" } })
    })
  )

  it.live("resumes a killed job after a torn line, from the journal where result.json lags or is gone", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const first = yield* Effect.scoped(
        Effect.tap(open({ directory }), (j) => j.record(started(0), failed(0), ended(0), started(1)))
      )
      appendFileSync(
        ownFile(directory),
        '{"version":1,"at":5,"_tag":"FromTheFuture"}\n{"version":1,"at":6,"_tag":"Atte'
      )
      for (const attempt of [2, 3]) {
        yield* Effect.scoped(
          Effect.gen(function* () {
            const journal = yield* open({ directory, runId: "another" })
            expect(journal).toMatchObject({ runId: first.runId, firstAttempt: attempt })
            yield* journal.record(started(attempt), succeeded(attempt), ended(attempt), {
              _tag: "JobEnded",
              status: "succeeded"
            })
          })
        )
        const { attempts, exitCode } = readResult(directory)
        expect(exitCode).toBe(0)
        expect(attempts.slice(0, 3).map((a: { outcome: string }) => a.outcome)).toEqual(["failed", "lost", "succeeded"])
        rmSync(join(directory, "result.json"))
      }
      expect(yield* read(directory, { tags: ["JobStarted"] })).toHaveLength(3)
      yield* read(directory, { onDamage: () => expect.unreachable("a torn line and a new tag are no damage") })
    })
  )

  it.live("refuses newer and damaged files, and leaves them as they were", () =>
    Effect.gen(function* () {
      for (const [text, cause] of [
        ['{"version":2}', /has version 2.*Upgrade/],
        ['{"version":1,"run', /damaged \(it is not valid JSON\)\. Move it aside/],
        ['{"version":1,"runId":3}', /damaged \(\$\.runId/]
      ] as const) {
        const directory = workspace({ "result.json": text })
        expect(yield* refusalOf(directory)).toMatch(cause)
        expect(readdirSync(directory)).toEqual(["result.json"])
        expect(readFileSync(join(directory, "result.json"), "utf8")).toBe(text)
      }
      const directory = workspace({ file: "" })
      expect(yield* refusalOf(join(directory, "file"))).toMatch(/cannot be used as a run folder: not a directory/)
      mkdirSync(join(directory, "events"))
      writeFileSync(ownFile(directory), '{"version":2,"at":1,"_tag":"JobStarted"}\n')
      expect(yield* refusalOf(directory)).toMatch(/\.jsonl: has version 2/)
    })
  )

  it.scopedLive("lets one of several jobs have the folder", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const [refused, running] = yield* Effect.partition([1, 2, 3, 4], () => open({ directory }), { concurrency: 4 })
      expect(running).toHaveLength(1)
      expect(refused[0]?.message).toContain(`another job is running in this folder (process ${process.pid}`)
      expect(yield* refusalOf(directory, "many nodes")).toMatch(/another job/)
      expect(yield* findRun(directory, { live: true })).toBe(directory)
    })
  )

  it.scopedLive("tells a live agent on another machine from a dead one, and a reused process id from its own", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const agents = join(directory, "agents")
      const own = yield* Effect.scoped(
        Effect.map(open({ directory }), () =>
          JSON.parse(readFileSync(join(agents, readdirSync(agents)[0] ?? ""), "utf8"))
        )
      )
      const remote = join(agents, "remote.json")
      writeFileSync(join(agents, "reused.json"), JSON.stringify({ ...own, started: "1" }))
      writeFileSync(remote, JSON.stringify({ ...own, host: "far", pidSpace: "other" }))
      const touch = (ago: number) => Effect.sync(() => utimesSync(remote, new Date(), new Date(Date.now() - ago)))
      const touching = yield* touch(0).pipe(Effect.delay(20), Effect.forever, Effect.fork)
      expect(yield* refusalOf(directory)).toMatch(/on far/)
      yield* Fiber.interrupt(touching)
      yield* touch(14_700)
      yield* open({ directory })
    })
  )

  it.scopedLive("is shared by the nodes of one job, and keeps what only the leader knew when the leader dies", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const options = { directory, runId: "r", job: "secret-endpoint" }
      const [b, c] = yield* Effect.all([open(options), open(options)], { concurrency: 2 })
      yield* Effect.scoped(
        Effect.gen(function* () {
          const a = yield* open(options)
          for (const node of [a, b, c]) yield* node.record(started(0))
          yield* a.record(
            { _tag: "RankStarted", attempt: 0, rank: 0, warm: true },
            { _tag: "RankFailed", attempt: 0, rank: 1, host: "a", summary: "x" }
          )
          for (const node of [a, b, c]) yield* node.record(failed(0), ended(0), started(1))
          yield* eventually(() => expect(readResult(directory).attempts[0].outcome).toBe("failed"))
        })
      )
      expect(yield* refusalOf(directory, "other")).toMatch(/another job/)
      for (const name of readdirSync(join(directory, "agents"))) {
        expect(readFileSync(join(directory, "agents", name), "utf8")).not.toContain("secret")
      }
      for (const node of [b, c])
        yield* node.record(failed(1, raised(0), true), ended(1), { _tag: "JobEnded", status: "failed" })
      expect(readResult(directory)).toMatchObject({
        status: "failed",
        exitCode: 1,
        attempts: [{ warm: true, reporters: [{ rank: 1 }] }, { failure: { ranks: [0] } }]
      })
      const entries = yield* read(directory)
      expect(new Set(entries.map((entry) => entry.node)).size).toBe(3)
      expect(entries.map((entry) => entry.at)).toEqual(entries.map((entry) => entry.at).sort())
    })
  )

  it.scopedLive("warns once of a full disk, and goes on", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const journal = yield* Effect.map(Layer.build(FileJournal.layer({ directory })), (built) =>
        Context.get(built, Journal)
      )
      symlinkSync("/dev/full", ownFile(directory))
      for (const event of [started(0), failed(0), ended(0), { _tag: "JobEnded", status: "failed" } as const])
        yield* journal.record(event)
      const seen = yield* Stream.runCollect(Stream.takeUntil(journal.events, (entry) => entry._tag === "JobEnded"))
      expect([...seen].filter((entry) => entry._tag === "Notice")).toMatchObject([
        { topic: "disk", message: expect.stringContaining("no space left") }
      ])
      expect(readResult(directory).status).toBe("failed")
    })
  )

  it.scoped("stays small over 500 restarts", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const { record } = yield* open({ directory })
      const error = raised(1, "ValueError", "x".repeat(10_000))
      for (let n = 0; n < 500; n++) yield* record(started(n), failed(n, error), ended(n))
      yield* record({ _tag: "JobEnded", status: "failed" })
      const { attempts } = readResult(directory)
      expect(attempts).toHaveLength(500)
      expect(attempts[0]).toEqual({
        ...attempts[499],
        attempt: 0,
        endedAt: expect.any(String),
        failure: { _tag: error._tag, ranks: [1], message: error.message, category: "user-code" }
      })
      expect(attempts[499].failure.traceback).toBe(error.traceback)
      expect(statSync(join(directory, "result.json")).size).toBeLessThan(500_000)
    })
  )

  it.scoped("writes no more for a restart after 3,000 than the lines that it pays for", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const { record } = yield* open({ directory })
      const written = () => Number(/wchar: (\d+)/.exec(readFileSync("/proc/self/io", "utf8"))?.[1])
      const isStored = (n: number) =>
        readFileSync(ownFile(directory), "utf8").includes(`"AttemptEnded","attempt":${n}}`)
      const restart = (n: number) => record(started(n), failed(n), ended(n))
      for (let n = 0; n < 3000; n++) yield* restart(n)
      yield* eventually(() =>
        expect([isStored(2999), readResult(directory).attempts.length > 2000]).toEqual([true, true])
      )
      const before = written()
      for (let n = 3000; n < 3060; n++)
        yield* Effect.zipRight(
          restart(n),
          eventually(() => expect(isStored(n)).toBe(true))
        )
      expect((written() - before) / 60).toBeLessThan(statSync(join(directory, "result.json")).size / 4)
    })
  )

  it.scoped("bounds reports, but keeps rare ones, NaN and the last step", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const { record } = yield* open({ directory })
      yield* record(started(0))
      for (let step = 1; step <= 3000; step++) {
        for (const rank of [1, 0]) yield* record({ _tag: "Reported", attempt: 0, rank, step, metrics: { loss: 1 } })
      }
      yield* record({ _tag: "Reported", attempt: 0, rank: 1, metrics: { accuracy: Number.NaN } }, succeeded(0))
      yield* record({ _tag: "JobEnded", status: "succeeded" })
      const reports = yield* read(directory, { tags: ["Reported"] })
      expect(reports).toHaveLength(2002)
      expect(reports.slice(-2)).toMatchObject([{ metrics: { accuracy: Number.NaN } }, { rank: 0, step: 3000 }])
    })
  )

  it.scopedLive("is followed from before the job starts, through lines longer than a block", () =>
    Effect.gen(function* () {
      const directory = workspace()
      const unread = Stream.runCollect(yield* openJournal(directory))
      expect([...(yield* unread)]).toEqual([])
      const error = raised(1, "ValueError", "€".repeat(100_000))
      yield* (yield* open({ directory })).record(started(0), failed(0, error), { _tag: "JobEnded", status: "failed" })
      expect([...(yield* unread)][2]).toMatchObject({
        verdict: { outcome: { error: { traceback: error.traceback } } }
      })
    })
  )
})
