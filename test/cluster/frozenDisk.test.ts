import { execFileSync, spawnSync } from "node:child_process"
import { mkdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { describe, expect, it, onTestFinished } from "vitest"
import { isAlive, readEvents, readResult, until, workspace } from "../support/job.js"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

/** A file system of this test's own. While it is frozen, the kernel holds every write to it. */
const disk = () => {
  const folder = workspace()
  const [image, path] = [join(folder, "image"), join(folder, "disk")]
  mkdirSync(path)
  execFileSync("mkfs.ext4", ["-q", image, "32M"])
  execFileSync("mount", ["-o", "loop", image, path])
  const thaw = () => void spawnSync("fsfreeze", ["--unfreeze", path])
  onTestFinished(() => {
    thaw()
    execFileSync("umount", ["--lazy", path])
  })
  return { path, thaw, freeze: () => execFileSync("fsfreeze", ["--freeze", path]) }
}

const saver = `
import os, time, regroup
def wait(name):
    print("waiting for", name, "as", os.getpid())
    while not os.path.exists(name):
        regroup.report({}, step=1)
        time.sleep(0.05)
with regroup.checkpoint(1) as folder:
    (folder / os.environ["RANK"]).write_text("weights")
    wait("frozen")
print("committed")
`

describe.skipIf(lacks("loop"))("on a frozen file system", () => {
  it("two nodes keep their beats, restart after a crash, and store it all afterwards", async () => {
    const { freeze, path, thaw } = disk()
    const port = await reservePort()
    const job = nodes(["--nnodes=2", `--master-port=${port}`, "--node-timeout=3", "--max-restarts=1"])
    const runDir = join(path, "run")
    const agents = [0, 1].map((rank) => job.agent([`--node-rank=${rank}`], { runDir }))
    await Promise.all(agents.map(({ up }) => up(0)))
    freeze()
    for (const agent of agents) expect((await agent.waitFor(/has not answered for 5 s, at (\S+)/))[1]).toContain(runDir)
    job.touch("fail.0.1")
    await Promise.all(agents.map(({ up }) => up(1)))
    thaw()
    job.touch("finish")
    expect(await exitCodes(agents)).toEqual([0, 0])
    expect(readResult(runDir).attempts).toMatchObject([{ failure: { ranks: [1] } }, { outcome: "succeeded" }])
    expect(readFileSync(join(runDir, "attempt_1/1/stdout.log"), "utf8")).toContain("up attempt=1")
    expect(readEvents(runDir).filter(({ _tag }) => _tag === "AttemptDecided")).toHaveLength(4)
  })

  const saving = async (flags: ReadonlyArray<string>) => {
    const { freeze, path, thaw } = disk()
    const job = nodes(["--nproc-per-node=2", ...flags], { "train.py": saver })
    const agent = job.agent([], { program: ["train.py"], runDir: join(path, "run") })
    const [, ...pids] = await agent.waitFor(/as (\d+)\n.*as (\d+)\n/s)
    freeze()
    job.touch("frozen")
    await agent.waitFor(/checkpoint.* has not answered|has not answered.*checkpoints/)
    return { agent, thaw, pids: pids.map(Number), runDir: join(path, "run") }
  }

  it("a commit is named, blames no rank, and goes through in the end", async () => {
    const { agent, runDir, thaw } = await saving(["--hang-warn=1", "--progress-timeout=3", "--health-check-timeout=3"])
    await sleep(4000)
    thaw()
    expect(await agent.finished).toMatchObject({ code: 0, stdout: expect.stringContaining("committed") })
    expect(readResult(runDir).attempts).toHaveLength(1)
  })

  it("SIGTERM ends the ranks and the job", async () => {
    const { agent, pids, thaw } = await saving(["--hang-warn=1", "--shutdown-timeout=1"])
    agent.child.kill("SIGTERM")
    // A thread that a frozen file system holds cannot be killed, unlike one that waits for NFS. So the process lingers.
    await until("the end of the main thread and the ranks", () => ![agent.pid, ...pids].some(isAlive))
    thaw()
    const { code, signal } = await agent.finished
    expect(code === 143 || signal === "SIGTERM").toBe(true)
  })
})
