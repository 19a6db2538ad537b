import { describe, expect, it } from "vitest"
import { runScript } from "../cli/support.js"
import { regroup, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

describe.skipIf(lacks("python"))("what has changed since the last attempt is named", () => {
  it("a script that was edited", async () => {
    const script = `
import os, sys, time
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if attempt == 1: open(__file__, "a").write("# the next experiment\\n")
sys.exit(attempt < 3)
`
    const { code, stderr } = await runScript(script, "--max-restarts 3 --restart-backoff 0")
    expect([code, stderr.match(/job\.py was edited.*attempt \d/g)]).toEqual([
      0,
      ["job.py was edited while the job ran, so attempt 2"]
    ])
  })

  it("the world size, which each checkpoint stores", async () => {
    const cwd = workspace({
      "job.py": `
import regroup
latest = regroup.latest_checkpoint()
print(latest and latest.world_size)
with regroup.checkpoint(1) as folder: (folder / "weights").write_text("1")
`
    })
    const run = (ranks: number) => regroup(["--run-dir=run", `--nproc-per-node=${ranks}`, "job.py"], { cwd }).finished
    const runs = [await run(2), await run(1), await run(1)]
    expect(runs.map(({ stdout }) => stdout)).toEqual(["None\nNone\n", "2\n", "1\n"])
    expect(runs.map(({ stderr }) => stderr.match(/world size has changed from \d to \d/g))).toEqual([
      null,
      ["world size has changed from 2 to 1"],
      null
    ])
  })
})
