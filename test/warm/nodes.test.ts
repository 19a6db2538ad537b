import { describe, expect, it } from "vitest"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

const train = `
import os, sys, time
preloaded = "colorsys" in sys.modules
import colorsys, regroup
regroup.barrier()
print(f"world={os.environ['WORLD_SIZE']} preloaded={preloaded}")
time.sleep(600 if os.environ["WORLD_SIZE"] == "1" else 0)
`

describe.skipIf(lacks("python"))("a job that grows", () => {
  it("restarts warm on the old node and on the new", async () => {
    const rendezvous = ["--rdzv-backend=c10d", `--rdzv-endpoint=127.0.0.1:${await reservePort()}`]
    const job = nodes([...rendezvous, "--nnodes=1:2", "--rdzv-conf=last_call_timeout=0.1"], { "train.py": train })
    const first = job.agent([], { program: ["train.py"] })
    await first.waitFor(/world=1 preloaded=False/)
    const second = job.agent([], { program: ["train.py"] })
    expect(await exitCodes([first, second])).toEqual([0, 0])
    for (const agent of [first, second]) expect(agent.output()).toContain("world=2 preloaded=True")
  })
})
