import { cpSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { regroup, root, start, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { killTraining } from "./kills.js"
import { trainer } from "./support.js"

const env = { PYTHONPATH: join(root, "python") }

describe.skipIf(lacks("torch"))("snapshots of PyTorch", { timeout: 400_000 }, () => {
  it("end with the weights of an undisturbed run, with accumulated gradients and writes behind the optimizer", () =>
    trainer("test/snapshots/train.py").endsAlike(
      "--nproc-per-node=3",
      "--inner --decay --accumulate=3 --pause=0.03 --steps=30",
      [7, 17, 24],
      6
    ))

  it("keep every kind of tensor and generator, and are never torn", async () => {
    const cwd = workspace()
    const script = join(root, "test/snapshots/kinds.py")
    const job = await regroup(
      ["--run-dir=run", "--max-restarts=1", "--snapshot-overhead=100%", "--persist-every=1ms", script],
      { cwd }
    ).finished
    expect(job.stdout, job.stderr).toMatch(/^restored from step [1-9]\d*\n$/)
    expect((await start(python, [script, "run/checkpoints"], { cwd, env }).finished).stdout).toMatch(
      /^\d\d+ are whole\n$/
    )
  })

  it("of format version 1 are loaded, resumed at another size, and refused for another model", async () => {
    const job = trainer("test/snapshots/train.py")
    cpSync(join(root, "test/fixtures/snapshot-v1"), join(job.cwd, "stored"), { recursive: true })
    const code =
      "import regroup; state = regroup.load('stored'); print(state['scheduler']['last_epoch'], *state['model']['4.weight'].shape)"
    expect((await start(python, ["-c", code], { cwd: job.cwd, env }).finished).stdout).toBe("3 8 8\n")
    const resumed = await job.run("--nproc-per-node=3 --checkpoint-dir=stored", "--width=8 --steps=5")
    expect(resumed).toMatchObject({ code: 0, starts: [{ step: 3, digest: "c5fb1ed3e1a0587e" }] })
    const wider = await job.run("--checkpoint-dir=stored", "--width=9")
    expect(wider).toMatchObject({ code: 1, starts: [] })
    expect(wider.stderr.replace(/\s+/g, " ")).toMatch(
      /not restarted .*'model' does not fit the snapshot of step 5: size mismatch for 0.weight/
    )
  })

  it("survive kills of ranks, a node and the supervisors", async () => {
    const { faults, lost } = await killTraining(workspace(), ["rank", "node", "rank", "rank", "supervisors", "rank"], 1)
    expect(faults).toEqual([])
    expect(Object.values(lost).flat()).toHaveLength(6)
  })
})
