import { existsSync, readFileSync } from "node:fs"
import { hostname } from "node:os"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import type { JobError } from "../../src/errors/job.js"
import { lossCheck } from "../../src/errors/traits.js"
import { WorkerExitedError, WorkerHealthCheckFailedError } from "../../src/errors/worker.js"
import { evictCulprit } from "../../src/layers/rendezvous/cluster/eviction.js"
import { newJob } from "../../src/layers/rendezvous/cluster/membership.js"
import type { Job } from "../../src/layers/rendezvous/cluster/records.js"
import type { Failed } from "../../src/services/Attempt.js"
import { until } from "../support/job.js"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

const ecc = "CUDA error: uncorrectable ECC error encountered"

describe("whom a failure costs its place", () => {
  const exited = (rank: number, lastOutput = "") =>
    new WorkerExitedError({ ranks: [rank], host: "", code: 1, signal: null, lastOutput })

  /** The proposals for these failures, in a job whose nodes `a` and `b` have two ranks each. */
  const after = (errors: ReadonlyArray<JobError>, { minNodes = 2, spares = 0 }) => {
    const terms = { minNodes, maxNodes: 2, nodeTimeout: 1000, storeTimeout: 1000, restartPolicy: "" }
    const members = ["a", "b"].map((id) => ({ id, host: id, pid: 1, address: id, serial: 1, size: 2 }))
    let job: Job = { ...newJob("instance", "run", terms), members }
    return errors.map((error) => {
      const failed: Failed = { _tag: "Failed", error, casualties: [], retry: "policy", stacks: [], notes: [] }
      const departures = { lost: new Map(), signalled: new Map(), unfit: new Set<string>(), spares }
      const { outcome, ...rest } = evictCulprit(job, { outcome: failed, leaving: [] }, departures)
      const verdict = { outcome, restartAfter: null }
      job = { ...job, last: { round: 0, verdict, dead: [], moved: job.last?.moved, ...rest } }
      return { ...outcome, ...rest }
    })
  }
  const evicted = (...given: Parameters<typeof after>) => after(...given).map(({ evicted = "-" }) => evicted)

  it.each([
    [{ spares: 1 }, "free", ["b"], "so a spare takes its place."],
    [{ minNodes: 1 }, "free", ["b"], "so the job goes on without it."],
    [{}, "policy", [], "but it stays: there is no spare, and --nnodes allows no fewer nodes."]
  ])("a hardware fault, with %o", (room, retry, leaving, words) => {
    expect(after([exited(3, ecc)], room)).toMatchObject([
      { retry, leaving, notes: [`b has a hardware fault, ${words}`] }
    ])
  })

  it("the third failure in a row on one node, which is named", () => {
    const story = after([exited(2), exited(3), exited(2)], { spares: 1 })
    expect(story).toMatchObject([{ retry: "policy" }, { retry: "policy" }, { retry: "free", evicted: "b" }])
    expect(story[2]).toMatchObject({ notes: [expect.stringMatching(/last 3 failures were all on b.*--exclude=b/)] })
    expect(evicted([exited(2), exited(2), exited(0), exited(2)], { spares: 1 }).join("")).toBe("----")
  })

  it("no second node, if the same rank fails on in its new place", () => {
    expect(evicted(Array(7).fill(exited(2)), { spares: 1 }).join("")).toBe("--b----")
  })

  it("nobody, for a loss that diverged or a failure on several nodes", () => {
    const check = (ranks: Array<number>, check: string, failure: string) =>
      Array(3).fill(new WorkerHealthCheckFailedError({ ranks, host: "", check, failure }))
    expect(evicted(check([0], lossCheck, "nan"), { spares: 1 }).join("")).toBe("---")
    expect(evicted(check([1, 2], "links", ecc), { spares: 1 }).join("")).toBe("---")
  })
})

/** On the file `ecc.ATTEMPT.RANK` it has a hardware fault. A stop takes it longer than a store outlives its host. */
const worker = `
import os, time, regroup
attempt, rank = os.environ["REGROUP_ATTEMPT"], os.environ["RANK"]
regroup.should_stop()
print(f"up attempt={attempt} rank={rank} world={os.environ['WORLD_SIZE']} restarts={os.environ['TORCHELASTIC_RESTART_COUNT']} master=- pid=0 .")
while not os.path.exists("finish"):
    if os.path.exists(f"ecc.{attempt}.{rank}"):
        raise RuntimeError("${ecc}")
    if regroup.should_stop():
        time.sleep(2.5)
        with regroup.checkpoint(1) as folder:
            (folder / "state").write_text("saved")
        break
    time.sleep(0.02)
`

describe.skipIf(lacks("python"))("nodes that share a run folder", () => {
  /** Two nodes, of which the host has rank 0. */
  const started = async () => {
    const meeting = `--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:${await reservePort()} --node-timeout 10m`
    const job = nodes(`--nnodes 1:2 --max-restarts 1 ${meeting}`.split(" "), { "job.py": worker })
    const agent = (isHost: boolean) =>
      job.agent(["--rdzv-conf", `is_host=${isHost},last_call_timeout=600`], { program: ["job.py"], runDir: "run" })
    const host = agent(true)
    await until("the host", () => existsSync(join(job.cwd, "run")))
    const other = agent(false)
    expect(await Promise.all([host.up(0), other.up(0)])).toMatchObject([{ rank: 0 }, { rank: 1 }])
    return { ...job, host, other, newcomer: () => agent(false) }
  }

  it("replace a bad node, go on without a second, and keep the last", async () => {
    const { host, newcomer, other, touch } = await started()
    const spare = newcomer()
    await spare.waitFor(/waits as a spare/)
    touch("ecc.0.1")
    expect(await spare.up(1)).toMatchObject({ rank: 1, world: 2, restarts: 0 })
    expect(await other.finished).toMatchObject({ code: 1, stderr: expect.stringContaining("node has left the job") })
    touch("ecc.1.0")
    expect(await spare.up(2)).toMatchObject({ rank: 0, world: 1, restarts: 0 })
    touch("ecc.2.0")
    expect(await spare.up(3)).toMatchObject({ world: 1, restarts: 1 })
    touch("finish")

    expect(await exitCodes([host, spare])).toEqual([0, 0])
    const faults = [/a spare takes its place/, /goes on without it/, /but it stays/].map((words) => ({
      failure: { category: "hardware" },
      notes: expect.arrayContaining([expect.stringContaining(`--exclude=${hostname()}`), expect.stringMatching(words)])
    }))
    expect(host.result()).toMatchObject({ status: "succeeded", attempts: [...faults, { outcome: "succeeded" }] })
  })

  it("can save on a stop, though the store's host was evicted and has nothing to wait for", async () => {
    const { cwd, host, other, touch } = await started()
    touch("ecc.0.0")
    await other.up(1)
    for (const { child } of [host, other]) child.kill("SIGTERM")
    expect(await exitCodes([host, other])).toEqual([143, 143])
    expect(readFileSync(join(cwd, "run/checkpoints/000001-step-1/state"), "utf8")).toBe("saved")
    expect(other.story()).toEqual(["0 UserExceptionWithTraceback", "1 interrupted"])
  })
})
