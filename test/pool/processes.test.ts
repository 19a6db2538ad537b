import { readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Effect } from "effect"
import { HostedRendezvous, start } from "effect-regroup"
import { isAlive, readResult, regroup, workspace } from "../support/job.js"
import { reservePort } from "../support/nodes.js"
import { lacks, python } from "../support/tools.js"
import { serve, Work } from "./requests.js"
import { attemptsOf } from "./support.js"

const module = new URL("main.ts", import.meta.url)
const recovery = "one-for-one"

/** The answers of `size` ranks, in rank order. */
const rollCall = (job, size: number) =>
  Effect.all(Array(size).fill(job.call(new Work({ millis: 20 }))), { concurrency: size }).pipe(
    Effect.repeat({ until: (all) => new Set(all.map(({ rank }) => rank)).size === size }),
    Effect.map((all) => all.toSorted((a, b) => a.rank - b.rank))
  )

describe("a pool of processes", () => {
  it.scopedLive("replaces only the lost one, and its run folder tells of it while it runs", () =>
    Effect.gen(function* () {
      const runDir = join(workspace(), "run")
      const options = { worldSize: 2, recovery, restart: 1, runDir, shutdownTimeout: 200, standby: false } as const
      const job = yield* start(module, options)
      const before = yield* rollCall(job, 2)
      expect(before.map(({ local }) => local)).toEqual(["0/2", "1/2"])

      const error = yield* Effect.flip(job.call(new Work({ millis: 0, fault: "block" })))
      expect(error._tag).toBe("SectionTimeoutError")
      const [lost, kept] = [error.ranks[0], 1 - error.ranks[0]]
      const after = yield* rollCall(job, 2)
      expect(after[kept]).toEqual(before[kept])
      expect(after[lost]).toMatchObject({ attempt: 1, local: `${lost}/2` })
      expect(isAlive(before[lost].pid)).toBe(false)

      const command = (...args: Array<string>) => Effect.promise(() => regroup([...args, runDir]).finished)
      const shown = JSON.parse((yield* command("status", "--json")).stdout)
      expect(shown.ranks.map(({ pid }) => pid)).toEqual(after.map(({ pid }) => pid))
      const stacks = yield* command("stacks")
      expect(stacks, stacks.stderr).toMatchObject({ code: 0, stdout: expect.stringMatching(/rank 0.*rank 1|ranks 0/s) })

      yield* job.stop
      expect(readResult(runDir)).toMatchObject({ status: "interrupted", attempts: [{ casualties: [] }, {}] })
      expect(after.filter(({ pid }) => isAlive(pid))).toEqual([])
    })
  )

  it.scopedLive.skipIf(lacks("python"))("runs one Python rank again, warm, and keeps the others' results", () =>
    Effect.gen(function* () {
      const cwd = workspace({
        "shard.py": `
import os, pathlib, time, regroup
rank, attempt = os.environ["RANK"], os.environ["REGROUP_ATTEMPT"]
if rank == "1":
    if attempt == "0":
        raise ValueError("bad shard")
    pathlib.Path("done").touch()
while not os.path.exists("done"):
    time.sleep(0.01)
print("rank", rank)
regroup.result(attempt)`
      })
      const runDir = join(cwd, "run")
      const job = yield* start(
        { python: "shard.py", cwd, env: { PYTHON_EXEC: python } },
        { worldSize: 3, recovery, restart: 1, runDir, output: "discard" }
      )
      expect(yield* job.await).toEqual(["0", "1", "0"])
      expect((yield* job.status).attempts).toMatchObject([{ failure: { summary: "ValueError: bad shard" } }, {}])
      expect(readFileSync(join(runDir, "attempt_0/2/stdout.log"), "utf8")).toBe("rank 2\n")
    })
  )
})

it.scopedLive("each node of a job serves its own calls, and may be resized", () =>
  Effect.gen(function* () {
    const endpoint = { host: "127.0.0.1", port: yield* Effect.promise(reservePort) }
    const node = (nodeRank: number) =>
      start(serve(), {
        rendezvous: HostedRendezvous.layer({ jobId: "j", nodes: { min: 2, max: 2 }, endpoint, nodeRank })
      })
    const [first, second] = yield* Effect.all([node(0), node(1)], { concurrency: 2 })
    const ranksOf = (job, size: number) => Effect.map(rollCall(job, size), (all) => all.map(({ rank }) => rank))
    expect([yield* ranksOf(first, 1), yield* ranksOf(second, 1)]).toEqual([[0], [1]])
    yield* second.resize(3)
    expect([yield* ranksOf(first, 1), yield* ranksOf(second, 3)]).toEqual([[0], [1, 2, 3]])
    expect(yield* attemptsOf(first)).toEqual(["2 resized", "4 null"])
  })
)
