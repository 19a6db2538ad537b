import { readdirSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { trainer } from "../snapshots/support.js"
import { root, start } from "../support/job.js"
import { frameworksPython, lacks } from "../support/tools.js"

const env = { PYTHON_EXEC: frameworksPython, HF_HUB_OFFLINE: "1", GLOO_SOCKET_IFNAME: "lo" }
const timeout = 600_000

describe.skipIf(lacks("frameworks"))("regroup.steps", { timeout }, () => {
  it("resumes FSDP2 and a StatefulDataLoader exactly, cuts shards anew at another size, and refuses the loader", async () => {
    const job = trainer("test/snapshots/train.py", env)
    const { ends } = await job.endsAlike(
      "--nproc-per-node=3",
      "--fsdp --loader --pause=0.05 --steps=24",
      [7, 17],
      3,
      "--run-dir=run"
    )
    const digest = ends[0].split(" ").at(-1)
    const code = `import hashlib, regroup
weights = [value for name, value in regroup.load("run")["model"].items() if name.endswith(("weight", "bias"))]
print(hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest()[:16])`
    const loading = start(frameworksPython, ["-c", code], { cwd: job.cwd, env: { PYTHONPATH: join(root, "python") } })
    expect((await loading.finished).stdout).toBe(`${digest}\n`)

    const refused = await job.run("--nproc-per-node=2 --run-dir=run", "--fsdp --loader --steps=26")
    expect(refused).toMatchObject({ code: 1, starts: [] })
    expect(refused.stderr.replace(/\s+/g, " ")).toContain(
      "'loader' in the snapshot of step 24 cannot be carried from 3 ranks to 2"
    )
    expect(await job.run("--nproc-per-node=2 --run-dir=run", "--fsdp --steps=26")).toMatchObject({
      code: 0,
      starts: [{ step: 24, digest }]
    })
  })

  it.skipIf(lacks("old-torch"))("resumes DDP exactly on Python 3.9 and torch 2.1", () =>
    trainer("test/snapshots/train.py", { PYTHON_EXEC: join(root, ".tools/old-torch/bin/python") }).endsAlike(
      "--nproc-per-node=3",
      "--pause=0.03 --steps=20",
      [9]
    )
  )

  it.skipIf(lacks("old-torch"))("takes snapshots after torch 2.1's compile has unhooked the optimizers", async () => {
    const job = trainer("test/snapshots/train.py", { PYTHON_EXEC: join(root, ".tools/old-torch/bin/python") })
    const { code, starts } = await job.run("", "--compile --accumulate=3 --pause=0.03 --steps=12 --crash-at=11")
    expect(code).toBe(0)
    expect([3, 6, 9]).toContain(starts[1].step)
  })
})

describe.skipIf(lacks("frameworks"))("--auto-resume", { timeout }, () => {
  it.each(["trainer", "lightning"])("ends %s with the weights and the loss of a run without it", async (framework) => {
    const job = trainer("test/frameworks/resumed.py", env)
    await job.endsAlike("--nproc-per-node=3", `${framework} --pause=0.05`, [5, 10, 12, 27], 3, "--auto-resume")
    if (framework === "trainer")
      expect(readdirSync(join(job.cwd, "out")).sort()).toEqual([12, 24, 30].map((step) => `checkpoint-${step}`))
  })

  it.each(["trainer", "lightning"])(
    "takes %s's own checkpoint where that is newer, and loses no step to SIGTERM",
    async (framework) => {
      const { begin, read } = trainer("test/frameworks/resumed.py", env)
      const run = (more: string) =>
        begin("--auto-resume --run-dir=run", `${framework} --workers=1 --epochs=1000 ${more}`)
      const killed = run("--crash-at=14")
      await killed.waitFor(/resuming from the snapshot/)
      killed.child.kill("SIGKILL")
      await killed.finished

      const stopped = run("")
      await stopped.waitFor(/begins at/)
      stopped.child.kill("SIGTERM")
      const { code, starts, warnings } = read(await stopped.finished)
      expect({ code, warnings }).toEqual({ code: 143, warnings: [] })
      expect(starts[0].step).toBeGreaterThanOrEqual(10)
      const again = run("")
      const [, step] = await again.waitFor(/begins at (\d+)/)
      expect(Number(step)).toBeGreaterThan(starts[0].step)
      expect(again.output()).toContain(`resuming from the checkpoint of step ${step}`)
    }
  )

  it("trains no further after Trainer's last step, at a restart or in a run that is started again", async () => {
    const { run } = trainer("test/snapshots/one_weight.py", env)
    const again = () => run("--auto-resume --run-dir=run", "trainer")
    expect(await again()).toMatchObject({ code: 0, ends: ["rank 0 ends with 5.0 and -2.0"] })
    expect(await again()).toMatchObject({ code: 0, ends: [expect.stringContaining("ends with 5.0")] })
  })

  it("resumes Lightning's weights and not their average, and saves when the rank itself gets SIGTERM", async () => {
    const { begin, cwd } = trainer("test/snapshots/one_weight.py", env)
    const { code, stderr, stdout } = await begin("--auto-resume --run-dir=run", "lightning").finished
    expect(code, stderr).toBe(143)
    expect(stderr).toMatch(/resuming from the snapshot of step [1-4]/)
    const steps = [...stdout.matchAll(/^step (\d+) has (.*)/gm)].map(([, step, weight]) => [step, weight].map(Number))
    expect(steps).toEqual(steps.map(([step]) => [step, step]))
    expect(readdirSync(join(cwd, "run/checkpoints"))).toContain(`000001-step-${Math.max(...steps.flat()) + 1}`)
  })

  it("says so, and stays out of the way, for a version that it does not know", async () => {
    const { code, warnings } = await trainer("test/frameworks/resumed.py", env).run(
      "--auto-resume",
      "lightning --epochs=1 --version=3.0.0"
    )
    expect({ code, warnings }).toEqual({
      code: 0,
      warnings: [expect.stringContaining("it does not know Lightning 3.0.0")]
    })
  })
})
