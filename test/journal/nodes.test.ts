import { expect, it } from "vitest"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

const script = `
import os, regroup
for step in range(10):
    if os.environ["RANK"] == "1":
        regroup.report(step=step)
    regroup.barrier()
assert os.environ["REGROUP_ATTEMPT"] == "1"
`

it.skipIf(lacks("python"))("steps that were lost on another node are warned of", async () => {
  const flags = ["--nnodes=2", "--master-addr=127.0.0.1", `--master-port=${await reservePort()}`, "--max-restarts=1"]
  const job = nodes([...flags, "--warm=off"], { "job.py": script })
  const agents = [0, 1].map((rank) => job.agent([`--node-rank=${rank}`], { program: ["job.py"] }))
  expect(await exitCodes(agents)).toEqual([0, 0])
  for (const agent of agents)
    expect(agent.output()).toContain("attempt 1 began again at step 0, though attempt 0 had reached step 9: 9 steps")
})
