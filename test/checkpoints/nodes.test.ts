import { mkdirSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { bin, type regroup, start } from "../support/job.js"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

const script = `
import os, time, regroup
rank, size = os.environ["RANK"], os.environ["WORLD_SIZE"]
fsync = os.fsync
os.fsync = lambda descriptor: (print("syncing"), fsync(descriptor))
latest = regroup.latest_checkpoint()
done = latest.step if latest else 0
for step in range(done + 1, 10**9):
    time.sleep(0.01)
    regroup.barrier()
    if regroup.should_stop():
        with regroup.checkpoint(step) as folder:
            (folder / rank).write_text("state")
        print(f"{size} stopped at {step}.")
        break
    if step == done + 1:
        print(f"{size} running from {done}.")
`
const program = ["train.py"]
const common = ["--checkpoint-dir=stored", "--node-timeout=10m"]

describe.skipIf(lacks("python"))("checkpoints across nodes", () => {
  it("are saved before the job grows and when it is pre-empted, and each node syncs", async () => {
    const meeting = ["--rdzv-backend=c10d", `--rdzv-endpoint=127.0.0.1:${await reservePort()}`]
    const job = nodes([...common, ...meeting, "--nnodes=1:2", "--rdzv-conf=last_call_timeout=0"], {
      "train.py": script
    })
    const first = job.agent([], { program })
    await first.waitFor(/1 running from 0\./)
    const second = job.agent([], { program })
    const [, step] = await first.waitFor(/1 stopped at (\d+)\./)
    const agents = [first, second]
    for (const agent of agents) await agent.waitFor(new RegExp(`2 running from ${step}\\.`))

    for (const agent of agents) agent.child.kill("SIGTERM")
    expect(await exitCodes(agents)).toEqual([143, 143])
    const [one, other] = agents.map((agent) => agent.output().match(/2 stopped at \d+/)?.[0])
    expect(one).toBeDefined()
    expect(other).toBe(one)
    // The leading node's supervisor syncs for its own ranks.
    expect(agents.map((agent) => agent.output().includes("syncing"))).toEqual([false, true])
  })

  it.skipIf(lacks("mounts"))("name a folder that the nodes do not share", async () => {
    const flags = [...common, "--nnodes=2", `--master-port=${await reservePort()}`, "--max-restarts=3"]
    const job = nodes(flags, { "train.py": script })
    mkdirSync(join(job.cwd, "stored"))
    const withOwnDisk: typeof regroup = (args, options) =>
      start(
        "unshare",
        ["-Urm", "sh", "-c", 'mount -t tmpfs tmpfs stored && exec "$@"', "sh", process.execPath, bin, ...args],
        options
      )
    const agents = [
      job.agent(["--node-rank=0"], { program }),
      job.agent(["--node-rank=1"], { program, start: withOwnDisk })
    ]
    expect(await exitCodes(agents)).toEqual([1, 1])
    for (const agent of agents) {
      expect(agent.result().attempts).toMatchObject([
        { failure: { message: expect.stringContaining("the nodes do not share the folder: rank 1 on") } }
      ])
    }
  })
})
