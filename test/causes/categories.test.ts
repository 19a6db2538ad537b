import { readFileSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { expect, it } from "@effect/vitest"
import { Arbitrary, Effect, FastCheck } from "effect"
import { JobError, StreamSyncFailedError, WorkerHealthCheckFailedError } from "effect-regroup"
import { categoryOf, traitsOf } from "../../src/errors/traits.js"
import { initialRanks } from "../../src/layers/watchdog/engine/ranks.js"
import { leftEarly, ofException, ofExit } from "../../src/layers/watchdog/rules/blame/evidence.js"
import type { Exited } from "../../src/services/WorkerGroup.js"
import { ended, failed, open, raised, started } from "../journal/support.js"
import { readResult, root, workspace } from "../support/job.js"

const [rank] = initialRanks({ worldSize: 1, nodes: [] })
const exit = (how: Partial<Exited>): Exited => ({
  ...{ _tag: "Exited", rank: 0, code: null, signal: null, lastOutput: "", outOfMemory: false },
  ...how
})
const exited = (how: Partial<Exited>) => ofExit(rank, exit(how), undefined).error
const uncaught = (summary: string) => ofException(rank, { summary, traceback: summary }, 1).error
const check = (ranks: Array<number>) => new WorkerHealthCheckFailedError({ ranks, host: "a", check: "", failure: "no" })

const noMemory = "torch.OutOfMemoryError: CUDA out of memory"
const badMemory = "RuntimeError: CUDA error: uncorrectable ECC error encountered"

it.each([
  ["an exception", "user-code", uncaught("ValueError: bad batch")],
  ["a full device", "out-of-memory", uncaught(noMemory)],
  ["a full device that the worker reports itself", "out-of-memory", raised(0, noMemory)],
  ["an ECC error", "hardware", uncaught(badMemory)],
  ["a peer that went without a cause", "network", uncaught("RuntimeError: [gloo] Connection closed by peer")],
  ["a download that broke", "user-code", uncaught("ConnectionResetError: Connection reset by peer")],
  ["an exit code", "user-code", exited({ code: 3 })],
  ["a signal that a shell passed on", "unknown", exited({ code: 139 })],
  ["a kill for memory", "out-of-memory", exited({ signal: "SIGKILL", outOfMemory: true })],
  ["a kill after a handled error", "unknown", exited({ signal: "SIGKILL", lastOutput: noMemory })],
  ["a full heap", "out-of-memory", exited({ signal: "SIGABRT", lastOutput: "JavaScript heap out of memory" })],
  ["NCCL's abort", "hang", exited({ signal: "SIGABRT", lastOutput: "Watchdog caught collective operation timeout" })],
  ["an early return", "user-code", leftEarly({ ...rank, exit: exit({ code: 0 }) }, "rank 1 is waiting")],
  ["a device check", "hardware", check([])],
  ["a worker's own check", "unknown", check([0])],
  ["an ECC error on a stream", "hardware", new StreamSyncFailedError({ ranks: [0], cause: badMemory })]
])("the category of %s is %s", (_, category, error) => {
  expect(categoryOf(error)).toBe(category)
})

it.each([
  [false, "[W1231 TCPStore.cpp:340] [c10d] TCP client failed to connect/validate - retrying: Connection reset by peer"],
  [false, "Retrying a download after ConnectionResetError(104, 'Connection reset by peer')"],
  [false, "wandb: [Errno 32] Broken pipe"],
  [true, "terminate called\n  what():  [gloo/transport/tcp/pair.cc:553] Read error: Connection reset by peer"]
])("a rank that exits after gloo's greeting is a casualty (%s) if it has printed %j", (casualty, words) => {
  const lastOutput = `[Gloo] Rank 0 is connected to 2 peer ranks.\n${words}`
  const evidence = ofExit(rank, exit({ code: 9, lastOutput }), undefined)
  expect([evidence.casualty, categoryOf(evidence.error)]).toEqual([casualty, casualty ? "network" : "user-code"])
})

it.each([
  ["Connection closed by peer", "network", undefined],
  ["Timed out waiting 2000ms for recv operation to complete", "hang", { millis: 2000 }]
])("a download's timeout is not taken for that of gloo's %j", (words, category, timeout) => {
  const lastOutput = `Read timed out, retrying after 5 seconds\n  what():  [gloo/transport/tcp/pair.cc:553] ${words}`
  const evidence = ofExit(rank, exit({ signal: "SIGABRT", lastOutput }), undefined)
  expect([categoryOf(evidence.error), evidence.timeout]).toEqual([category, timeout])
})

it("the error reference gives each tag's category, and says which are never retried", () => {
  const lines = readFileSync(join(root, "docs/errors.md"), "utf8").split("\n")
  const neverRetried = lines.slice(lines.indexOf("## Errors that are never retried")).join("\n").split("\n## ")[0]
  for (const member of JobError.members) {
    const [error] = FastCheck.sample(Arbitrary.make<JobError, unknown, never>(member), { seed: 1, numRuns: 1 })
    const row = lines.find((line) => line.startsWith(`| \`${member._tag}\` |`))
    expect(row, member._tag).toContain(`\`${categoryOf(error)}\``)
    expect(neverRetried.includes(`\`${member._tag}\``), member._tag).toBe(traitsOf(error).retry === "never")
  }
})

it.live("result.json gains categories, and keeps failures that have none or one that is not known", () =>
  Effect.gen(function* () {
    const directory = workspace()
    const stored = readResult(join(root, "test/fixtures/run-v1/run"))
    stored.attempts[1].failure.category = "from-a-later-release"
    writeFileSync(join(directory, "result.json"), JSON.stringify(stored))

    const error = raised(1, noMemory)
    const events = [
      started(3),
      failed(3, error, true),
      ended(3),
      { _tag: "JobEnded", status: "failed", error } as const
    ]
    yield* Effect.scoped(Effect.flatMap(open({ directory }), ({ record }) => record(...events)))

    const { attempts, failure, version } = readResult(directory)
    expect([version, failure.category]).toEqual([1, "out-of-memory"])
    expect(attempts.slice(0, 3)).toEqual(stored.attempts)
    expect(attempts[3].failure.category).toBe("out-of-memory")
  })
)
