import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { workspace } from "../support/job.js"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"
import { project } from "./support.js"

const train = `
import os, sys, time
preloaded = "walker" in sys.modules
import walker, sized, regroup
regroup.barrier()
print(f"world={sized.world} preloaded={preloaded}")
while len(os.listdir(os.environ["MARKS"])) < 2: time.sleep(0.02)
print("prepared")
time.sleep(600 if os.environ["WORLD_SIZE"] == "1" else 0)
`

describe.skipIf(lacks("python"))("a job that grows", () => {
  it("restarts warm on the old node and on the new", async () => {
    const rendezvous = ["--rdzv-backend=c10d", `--rdzv-endpoint=127.0.0.1:${await reservePort()}`]
    // As tqdm does; and a package that the cold rank and then its spare import, for a world of one.
    const home = project({
      "site-packages/walker.py": "import os; own = {k: v for k, v in os.environ.items() if k.startswith('BAR_')}",
      "site-packages/sized.py":
        "import os; world = os.environ['WORLD_SIZE']; open(f\"{os.environ['MARKS']}/{os.getpid()}\", 'w').close()"
    })
    // A scheduler may set WORLD_SIZE for the launcher.
    const env = { PYTHONPATH: join(home, "site-packages"), MARKS: workspace(), WORLD_SIZE: "1" }
    const job = nodes([...rendezvous, "--nnodes=1:2", "--rdzv-conf=last_call_timeout=0.1"], { "train.py": train })
    const first = job.agent([], { program: ["train.py"], env })
    await first.waitFor(/world=1 preloaded=False\s+prepared/)
    const second = job.agent([], { program: ["train.py"], env })
    expect(await exitCodes([first, second])).toEqual([0, 0])
    for (const agent of [first, second]) expect(agent.output()).toContain("world=2 preloaded=True")
  })
})

describe.skipIf(lacks("python"))("a job that shrinks", () => {
  it("restarts warm where the ranks change, and with them a folder that the script names", async () => {
    const script = `
import os, sys, time
preloaded, world = "shared" in sys.modules, os.environ["WORLD_SIZE"]
os.environ["CACHE"] = "cache" + os.environ["RANK"]
import shared, regroup
cached = __import__("cached")
regroup.barrier()
print(f"rank {os.environ['RANK']} of {world}: {cached.folder} preloaded={preloaded}")
while world == "4" and not all(map(os.path.exists, ["spare.cache2", "spare.cache3"])): time.sleep(0.02)
print(f"prepared for {world}")
time.sleep(0 if world == "3" else 600)`
    const home = project({
      "site-packages/shared.py": "",
      "site-packages/cached.py": `import os; folder = os.environ["CACHE"]
if b"template" in open("/proc/self/cmdline", "rb").read(): open(f"spare.{folder}", "w").close()`
    })
    const rendezvous = ["--rdzv-backend=c10d", `--rdzv-endpoint=127.0.0.1:${await reservePort()}`]
    const flags = ["--nnodes=1:3", "--max-restarts=1", "--rdzv-conf=last_call_timeout=0.1"]
    const job = nodes([...rendezvous, ...flags], { "train.py": script })
    const options = { program: ["train.py"], env: { PYTHONPATH: join(home, "site-packages") } }
    const first = job.agent([], options)
    await first.waitFor(/prepared for 1/)
    const middle = job.agent([], options)
    await middle.waitFor(/prepared for 2/)
    const last = job.agent(["--nproc-per-node=2"], options)
    await last.waitFor(/prepared for 4/)
    middle.child.kill("SIGKILL")
    expect(await exitCodes([first, last])).toEqual([0, 0])
    for (const rank of [1, 2]) expect(last.output()).toContain(`rank ${rank} of 3: cache${rank} preloaded=True`)
  })
})
