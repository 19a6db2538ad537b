import { describe, expect, it } from "vitest"
import { expandHostlist } from "../../src/programs/cli/run/hostlist.js"
import { readTimeLeft } from "../../src/programs/cli/run/timeLimit.js"
import { planOf, refusalOf } from "./support.js"

/** The second task of a step on two nodes of an allocation of four. */
const step = {
  SLURM_JOB_ID: "41",
  SLURM_STEP_ID: "2",
  SLURM_JOB_NODELIST: "gpu[07-10]",
  SLURM_JOB_NUM_NODES: "4",
  SLURM_STEP_NODELIST: "gpu[09-10]",
  SLURM_STEP_NUM_NODES: "2",
  SLURM_STEP_NUM_TASKS: "2",
  SLURM_NODEID: "1",
  SLURM_PROCID: "1"
}
const fresh = expect.stringMatching(/^19700101-000000-/)

describe("in a step", () => {
  it("the nodes, rank, endpoint, id and folder need no flags", () => {
    expect(planOf("-m train", step)).toMatchObject({
      flags: { nnodes: { min: 2, max: 2 } },
      topology: { _tag: "Hosted", host: "gpu09", port: 31273, nodeRank: 1 },
      runId: "slurm-41.2",
      runName: "slurm-41.2"
    })
  })

  it("a requeue has the same folder and another id", () => {
    const plan = planOf("-m train", { ...step, SLURM_RESTART_COUNT: "3" })
    expect(plan).toMatchObject({ runId: "slurm-41.2-requeue3", runName: "slurm-41.2" })
  })

  it("flags and their variables win", () => {
    expect(planOf("--master-addr ib0 --nnodes 1:2 -m train", { ...step, PET_MASTER_PORT: "5" })).toMatchObject({
      flags: { nnodes: { min: 1, max: 2 } },
      topology: { host: "ib0", port: 5, nodeRank: 1 }
    })
    expect(planOf("--rdzv-backend c10d -m train", step).topology).toEqual({
      _tag: "Hosted",
      host: "gpu09",
      port: 31273
    })
    expect(planOf("--rdzv-backend c10d --rdzv-endpoint a:1 --rdzv-id x -m train", step)).toMatchObject({
      topology: { host: "a", port: 1 },
      runId: "x"
    })
  })

  it.each(["--standalone", "--nnodes 1"])("%s makes each task a job with its own folder", (flag) => {
    expect(planOf(`${flag} -m train`, step)).toMatchObject({
      topology: { _tag: "OneNode" },
      runName: "slurm-41.2-task1"
    })
  })

  it("a task for each GPU is one job, whose ranks have Slurm's places", () => {
    const task = { SLURM_STEP_NUM_TASKS: "7", SLURM_STEP_TASKS_PER_NODE: "4,3", SLURM_PROCID: "6", SLURM_LOCALID: "2" }
    expect(planOf("-m train", { ...step, ...task, CUDA_VISIBLE_DEVICES: "0,1,2" })).toMatchObject({
      flags: { nnodes: { min: 7, max: 7 } },
      topology: { host: "gpu09", nodeRank: 6 },
      rankEnv: { LOCAL_RANK: "2", LOCAL_WORLD_SIZE: "3", GROUP_RANK: "1", GROUP_WORLD_SIZE: "2" }
    })
    expect(planOf("-m train", { ...step, ...task, CUDA_VISIBLE_DEVICES: "2" }).rankEnv).toEqual({})
    expect(planOf("-m train", { ...step, ...task, SLURM_STEP_NODELIST: "gpu09" }).topology).toMatchObject({
      host: "127.0.0.1"
    })
  })

  it("a node beyond --nnodes is a spare, unless the flags place the nodes", () => {
    const third = { ...step, SLURM_STEP_NODELIST: "gpu[08-10]", SLURM_STEP_NUM_TASKS: "3", SLURM_NODEID: "2" }
    expect(planOf("--nnodes 2 -m train", third)).toMatchObject({
      topology: { _tag: "Hosted", host: "gpu08", port: 31273, nodeRank: undefined },
      warnings: []
    })
    expect(planOf("--nnodes 2 --node-rank 1 -m train", third).topology).toMatchObject({ nodeRank: 1 })
    expect(refusalOf("--nnodes 2 -m train", { ...step, SLURM_STEP_NUM_TASKS: "8" })).toContain("Leave --nnodes out")
  })

  it("nodes that each have a step of their own get one id and one folder", () => {
    const [first, second] = [0, 1].map((n) =>
      planOf(`--nnodes 2 --node-rank ${n} --master-addr a -m train`, {
        ...step,
        ...{ SLURM_STEP_ID: `${n}`, SLURM_STEP_NUM_TASKS: "1", SLURM_STEP_NODELIST: `n${n}` }
      })
    )
    expect(second).toMatchObject({
      runId: first.runId,
      runName: first.runName,
      topology: { ...first.topology, nodeRank: 1 }
    })
  })

  it("the list's first host is node 0, whatever number a heterogeneous step gives it", () => {
    expect(planOf("-m train", { ...step, SLURMD_NODENAME: "gpu09" }).topology).toMatchObject({
      host: "gpu09",
      nodeRank: 0
    })
  })

  it("several tasks a node that each start several workers, or a broken list, are refused by name", () => {
    expect(refusalOf("--nproc-per-node 4 -m train", { ...step, SLURM_STEP_NUM_TASKS: "8" })).toContain(
      "--ntasks-per-node=1"
    )
    expect(refusalOf("-m train", { ...step, SLURM_STEP_NODELIST: "n[2-1]" })).toContain("SLURM_STEP_NODELIST")
  })
})

describe("outside a step", () => {
  const batch = { SLURM_JOB_ID: "41", SLURM_JOB_NODELIST: "gpu[07-10]", ENVIRONMENT: "BATCH" }

  it("each command of a batch script is a job of one node, which a requeue resumes", () => {
    const [first, again, other] = ["a", "a", "b"].map((name) => planOf(`-m train ${name}`, batch))
    expect(first).toMatchObject({ topology: { _tag: "OneNode" }, runName: again.runName })
    expect(other.runName).not.toBe(first.runName)
  })

  it.each([{ SLURM_PTY_PORT: "4000" }, { SLURM_STEP_ID: "4294967290" }])("a shell (%o) starts new jobs", (shell) => {
    expect(planOf("-m train", { ...step, ...shell })).toMatchObject({ topology: { _tag: "OneNode" }, runName: fresh })
  })
})

it.each([
  ["gpu[08-11,15],login1", "gpu08 gpu09 gpu10 gpu11 gpu15 login1"],
  ["n[9-11]", "n9 n10 n11"],
  ["n[098-101]", "n098 n099 n100 n101"],
  ["r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"],
  ["n[3,1]", "n3 n1"],
  ...["", "n[2-1]", "n[1-2", "n1]", "n[a]", "n[]", "n[0-99999999999]", "a[1-9999]b[1-9999]"].map((list) => [
    list,
    undefined
  ])
])("the node list %s", (list, hosts) => {
  expect(expandHostlist(list)?.join(" ")).toBe(hosts)
})

it.each([
  ["0:59", 59],
  ["1:02:03", 3723],
  ["2-00:00:01", 172_801],
  ["squeue: warning: old plug-in\n10:00", 600],
  ["UNLIMITED", Infinity],
  ["INVALID", 0],
  ["", Number.NaN]
])("the time left %j", (text, seconds) => {
  expect(Number(readTimeLeft(text)) / 1000).toBe(seconds)
})

it("takes no setting from the variable that Kubernetes makes for a Service", () => {
  const env = { REGROUP_METRICS_PORT: "tcp://127.0.0.1:9090" }
  expect(planOf("-m train", env).settings.metricsPort).toBeUndefined()
})
