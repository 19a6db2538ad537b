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
    const env = { PYTHONPATH: join(home, "site-packages"), MARKS: workspace() }
    const job = nodes([...rendezvous, "--nnodes=1:2", "--rdzv-conf=last_call_timeout=0.1"], { "train.py": train })
    const first = job.agent([], { program: ["train.py"], env })
    await first.waitFor(/world=1 preloaded=False\s+prepared/)
    const second = job.agent([], { program: ["train.py"], env })
    expect(await exitCodes([first, second])).toEqual([0, 0])
    for (const agent of [first, second]) expect(agent.output()).toContain("world=2 preloaded=True")
  })
})
