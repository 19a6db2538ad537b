import { mkdtempSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { afterAll, beforeAll, describe, expect, it } from "@effect/vitest"
import { Effect, Layer, Stream } from "effect"
import { type JournalEntry, type LaunchOptions, type LocalWorkers, launch, WorkerGroup } from "effect-regroup"
import { Conformance } from "effect-regroup/testing"
import { build } from "esbuild"
import { isAlive, root } from "../support/job.js"

const folder = mkdtempSync(join(tmpdir(), "regroup-test-"))
const module = join(folder, "main.mjs")

// A bundle starts several times faster than the sources do.
beforeAll(async () => {
  const alias = { "effect-regroup": join(root, "src/index.ts"), "effect-regroup/testing": join(root, "src/testing.ts") }
  const entryPoints = [join(root, "test/library/main.ts")]
  await build({ entryPoints, alias, outfile: module, bundle: true, platform: "node", format: "esm" })
})
afterAll(() => rmSync(folder, { recursive: true, force: true }))

const inFibers = (scenario: string, options: object) => launch(Conformance.worker(scenario), options)
const inProcesses = (scenario: string, options: LaunchOptions) =>
  launch({ module, args: [scenario] }, { ...options, ...Conformance.schemas, standby: false })

// The example's group of threads is checked against the built package, in test/package/threads.test.ts.
describe.each([
  ["fibers", Conformance.checks(inFibers, { isolated: false, deadline: 700 })],
  ["processes", Conformance.checks(inProcesses)]
])("a group of %s", (_, checks) => {
  for (const { name, run } of checks) it.effect(name, () => run)
})

describe("the suite refuses a group that", () => {
  const failureOf = (words: string, change: (workers: LocalWorkers) => Partial<LocalWorkers>, timeout?: number) => {
    const workerGroup = Layer.effect(
      WorkerGroup,
      Effect.map(WorkerGroup, ({ start }) => ({
        start: (...args) => Effect.map(start(...args), (workers) => ({ ...workers, ...change(workers) }))
      }))
    )
    const broken = (scenario: string, options: object) => inFibers(scenario, { ...options, workerGroup })
    const check = Conformance.checks(broken, { deadline: 700, timeout }).find(({ name }) => name.includes(words))
    return Effect.map(Effect.flip(check.run), ({ message }) => message)
  }

  it.effect("inspects a rank without its stack", () =>
    Effect.gen(function* () {
      const message = yield* failureOf("missing root", ({ command, events }) => ({
        command: (given) =>
          given._tag === "Send"
            ? command(given)
            : events.offerAll(given.ranks.map((rank) => ({ _tag: "Inspected", rank, state: "sleeping" })))
      }))
      expect(message).toMatch(/^the group fails the check "warns of a missing root.*stack: \/loadData\//s)
    })
  )

  it.effect("keeps no survivors", () =>
    Effect.gen(function* () {
      const message = yield* failureOf("from a stuck stream", ({ stop }) => ({
        stop: (verdict, grace) => stop({ ...verdict, restartAfter: null }, grace)
      }))
      expect(message).toContain("survived: false")
    })
  )

  it.effect("delivers nothing", () =>
    Effect.gen(function* () {
      expect(yield* failureOf("every collective", () => ({ command: () => Effect.void }), 100)).toBe(
        'the group fails the check "runs every collective, in the world and in subgroups": it had not ended after 100ms'
      )
    })
  )
})

describe("worker processes alone", () => {
  it.live("report a throw outside any fiber", () =>
    Effect.gen(function* () {
      const error = yield* Effect.flip(inProcesses("throwsInTimer", { worldSize: 2 }))
      expect(error).toMatchObject({ ranks: [1], traceback: expect.stringContaining("loadShard") })
    })
  )

  it.live("keep their pids in place of a restart, when a peer is killed", () =>
    Effect.gen(function* () {
      const entries: Array<JournalEntry> = []
      const events = (tag: JournalEntry["_tag"]) => entries.filter(({ _tag }) => _tag === tag)
      const observe = Stream.runForEach((entry: JournalEntry) => Effect.sync(() => entries.push(entry)))
      const after = yield* inProcesses("killedOnce", { worldSize: 3, recovery: "in-place", restart: 1, observe })
      const before = events("RankStarted").slice(0, 3)
      expect(before.map(({ pid }, rank) => pid === after[rank].pid)).toEqual([true, false, true])
      expect(after[0]).toMatchObject({ attempt: 1, variable: "1" })
      expect(events("AttemptDecided")[0].verdict.outcome.error).toMatchObject({ signal: "SIGKILL", ranks: [1] })
      expect(after.filter(({ pid }) => isAlive(pid))).toEqual([])
    })
  )

  it.live("take a workerLayer in runWorker", () =>
    Effect.gen(function* () {
      expect(yield* inProcesses("layered", { worldSize: 2 })).toEqual(["shard 0: 20", "shard 1: 20"])
    })
  )
})
