import { mkdirSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { readEvents, readResult, regroup, root, until, workspace } from "../support/job.js"
import { frameworksPython, lacks } from "../support/tools.js"

/** Runs one of the benchmark's scripts, and says which packages the rank had before its first line. */
const train = `
import os, runpy, sys
script = sys.argv.pop(1)
sys.path.insert(0, os.path.dirname(script))
print("had", *sorted({"torch._dynamo", "torch.distributed.fsdp", "transformers.trainer", "accelerate"} & set(sys.modules)))
runpy.run_path(script, run_name="__main__")
`

describe.skipIf(lacks("frameworks"))("a script that sets a variable and then imports", () => {
  it.each([
    ["trainer", "transformers.trainer"],
    ["lightning_ddp", "torch._dynamo"],
    ["accelerate_loop", "accelerate"],
    ["fsdp2", "torch.distributed.fsdp"]
  ])("restarts warm, with nothing left out: %s", async (script, module) => {
    const cwd = workspace({ "train.py": train })
    mkdirSync(join(cwd, "saves"))
    const flags = ["--nproc-per-node=2", "--max-restarts=1", "--restart-backoff=off", "--run-dir=run"]
    const job = regroup([...flags, "train.py", join(root, `bench/workers/frameworks/${script}.py`), "saves"], {
      cwd,
      env: { PYTHON_EXEC: frameworksPython, HF_HUB_OFFLINE: "1", GLOO_SOCKET_IFNAME: "lo" }
    })
    const pids = () => [...job.output().matchAll(/stepped .*"pid": (\d+)/g)].map((match) => Number(match[1]))
    await until(job.output, () => pids().length === 2)
    process.kill(pids()[0] ?? Number.NaN, "SIGKILL")
    await until(job.output, () => pids().length === 4)
    job.child.kill("SIGTERM")
    const { stdout } = await job.finished

    const run = join(cwd, "run")
    expect(readEvents(run).filter(({ topic }) => topic === "warm")).toEqual([])
    expect(readResult(run).attempts).toMatchObject([{ warm: false }, { warm: true }])
    expect(stdout.match(/^had.*/gm)?.map((line) => line.includes(module))).toEqual([false, false, true, true])
  })
})
