import { connect } from "node:net"
import { join } from "node:path"
import { describe, expect, it, onTestFinished } from "vitest"
import { startEtcd } from "../support/etcd.js"
import { bin, readEvents, regroup, start } from "../support/job.js"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

const twoNodes = async (files: Record<string, string> = {}) => {
  const port = await reservePort()
  return { port, ...nodes(["--nnodes=2", "--master-addr=127.0.0.1", `--master-port=${port}`], files) }
}

describe("a job's port", () => {
  it("serves its nodes among more idle connections than it may have files, and tells of a refused node", async () => {
    const job = await twoNodes()
    const withFewFiles: typeof regroup = (args, options) =>
      start("prlimit", ["--nofile=256:256", process.execPath, bin, ...args], options)
    const host = job.agent(["--node-rank=0", "--max-restarts=1"], { start: withFewFiles })
    const stranger = job.agent(["--node-rank=1"], { env: { REGROUP_TOKEN: "another secret" } })
    await host.waitFor(/a node at 127\.0\.0\.1 was refused/)
    expect(await exitCodes([stranger])).not.toEqual([0])

    const crowd = () =>
      Promise.all(
        Array.from({ length: 300 }, () => {
          const socket = connect(job.port, "127.0.0.1").on("error", () => {})
          onTestFinished(() => void socket.destroy())
          return new Promise((resolve) => socket.once("connect", resolve).once("close", resolve))
        })
      )
    await crowd()
    const other = job.agent(["--node-rank=1", "--max-restarts=1"])
    await Promise.all([host.up(0), other.up(0)])
    await crowd()
    job.touch("fail.0.1")
    await Promise.all([host.up(1), other.up(1)])
    job.touch("finish")
    expect(await exitCodes([host, other])).toEqual([0, 0])
  })
})

it.skipIf(lacks("python"))("another node's flood of reports loses no node, and not its last report", async () => {
  const job = await twoNodes({
    "train.py": `
import os, time, regroup
metrics, end = {f"m{i}": i / 7 for i in range(1000)}, time.monotonic() + 4
while os.environ["RANK"] == "1" and time.monotonic() < end:
    regroup.report(metrics, step=1)
if os.environ["RANK"] == "1":
    regroup.report({"last": 1}, step=2)
regroup.barrier()
`
  })
  const agents = [0, 1].map((rank) => job.agent([`--node-rank=${rank}`], { program: ["train.py"] }))
  expect(await exitCodes(agents)).toEqual([0, 0])
  expect(readEvents(join(job.cwd, "run0")).findLast(({ _tag }) => _tag === "Reported")).toMatchObject({ step: 2 })
})

it("workers inherit none of the job's secrets", async () => {
  const env = { REGROUP_TOKEN: "hush-1", REGROUP_ETCD_PASSWORD: "hush-2", PET_RDZV_CONF: "password=hush-3,timeout=9" }
  const { code, stdout } = await nodes([]).agent([], { env, program: ["--no-python", "env"] }).finished
  expect(code).toBe(0)
  expect(stdout).toContain("PET_RDZV_CONF=timeout=9\n")
  expect(stdout).not.toContain("hush")
})

it.skipIf(lacks("etcd"))("a node that comes after the job's end leaves its outcome alone", async () => {
  const { endpoint } = await startEtcd()
  const job = nodes(["--rdzv-backend=etcd", `--rdzv-endpoint=${endpoint}`, "--rdzv-id=job", "--nnodes=2"])
  job.touch("finish")
  expect(await exitCodes([0, 1].map(() => job.agent([], { runDir: "run" })))).toEqual([0, 0])
  const stored = job.read("run/result.json")
  expect(await exitCodes([job.agent(["--startup-timeout=1"], { runDir: "run" })])).toEqual([1])
  expect(job.read("run/result.json")).toBe(stored)
  const status = await regroup(["status", "--json", "run"], { cwd: job.cwd }).finished
  expect(JSON.parse(status.stdout).status).toBe("succeeded")
})
