import { existsSync, readdirSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { signal } from "../../src/layers/platform/signals.js"
import { descendantsOf } from "../support/descendants.js"
import { readEvents, readResult, regroup, root, until, workspace } from "../support/job.js"
import { frameworksPython, lacks } from "../support/tools.js"

const env = { PYTHON_EXEC: frameworksPython, HF_HUB_OFFLINE: "1", GLOO_SOCKET_IFNAME: "lo" }

const launch = (name: string, args: string) => {
  const cwd = workspace()
  const flags = ["--nproc-per-node=2", "--max-restarts=2", "--run-dir=run", "--shutdown-timeout=1h"]
  const job = regroup([...flags, join(root, "examples", name), "--out=out", ...args.split(" ")], { cwd, env })
  const runDir = join(cwd, "run")
  const reports = (attempt: number) =>
    (existsSync(join(runDir, "events")) ? readEvents(runDir) : []).filter(
      (event) => event._tag === "Reported" && event.attempt === attempt && event.rank === 0
    )
  const failures = () => readResult(runDir).attempts.map(({ failure }: { failure: unknown }) => failure)
  /** Signals every process, as Slurm does. */
  const preempt = async (attempt: number, from: number, earlyRank?: number) => {
    await until(job.output, () => reports(attempt).some(({ step }) => step >= from), timeout)
    const early = readEvents(runDir).findLast(({ _tag, rank }) => _tag === "RankStarted" && rank === earlyRank)
    if (early !== undefined) {
      signal(early.pid, "SIGTERM")
      const { step: signalledAt } = reports(attempt).at(-1)
      await until(job.output, () => reports(attempt).at(-1).step > signalledAt + 1)
    }
    for (const pid of [...descendantsOf(job.pid), job.pid]) signal(pid, "SIGTERM")
    expect((await job.finished).code).toBe(143)
    expect(job.output()).not.toMatch(/DataLoader worker|EnforceNotMet/)
  }
  const status = async () => (await regroup(["status", "run"], { cwd }).finished).stdout
  return { ...job, cwd, reports, failures, preempt, status }
}

const timeout = 600_000
const raised = { summary: "ValueError: bad batch at step 8", ranks: [1] }
const killed = { signal: "SIGKILL", ranks: [1] }

/** The first crash comes before any checkpoint, and the second after that of step 20. */
const faults = "--save-every=20 --crash-at=8,25"
const expectRecovery = async (job: ReturnType<typeof launch>) => {
  expect(job.failures()).toMatchObject([raised, killed, null])
  expect(job.output().match(/began again.*/g)).toEqual([expect.stringMatching(/at step 1, .* [78] steps were lost/)])
  expect(job.reports(2)[0].step).toBe(21)
  expect(job.reports(2).filter(({ step }) => step === 30)).toContainEqual(
    expect.objectContaining({ metrics: expect.objectContaining({ loss: expect.any(Number) }) })
  )
  expect(await job.status()).toMatch(/Metrics: loss \d/)
}

describe.skipIf(lacks("frameworks"))("an example that does not import regroup", { timeout }, () => {
  it("on Trainer survives faults, shows its steps and loss, and saves on SIGTERM", async () => {
    const job = launch("hf_trainer.py", `--steps=1000000 ${faults} --save-on-sigterm`)
    // One rank's timer runs out some steps before the other's.
    await job.preempt(2, 30, 1)
    await expectRecovery(job)
    const saved = readdirSync(join(job.cwd, "out", `checkpoint-${job.reports(2).at(-1).step}`))
    expect(saved).toEqual(expect.arrayContaining(["trainer_state.json", "rng_state_0.pth", "rng_state_1.pth"]))
    expect(saved).not.toContain("checkpoint-is-incomplete.txt")
  })

  it("on Lightning does the same", async () => {
    const job = launch("lightning_fit.py", `--steps=1000000 ${faults} --save-on-sigterm`)
    await job.preempt(2, 30)
    await expectRecovery(job)
    expect(job.output()).toContain(`saved step ${job.reports(2).at(-1).step}\n`)
  })

  it("on Accelerate resumes after an exception", async () => {
    const job = launch("accelerate_loop.py", "--steps=12 --save-every=5 --crash-at=8")
    const stdout = expect.stringMatching(/resuming after step 5\n.*ended at step 12/s)
    expect(await job.finished).toMatchObject({ code: 0, stdout })
    expect(job.failures()).toMatchObject([raised, null])
  })
})

it.skipIf(lacks("frameworks"))("pytorch_lightning reports for each optimizer step, until the script does", async () => {
  const cwd = workspace({
    "job.py": `
import pytorch_lightning as pl, regroup, torch
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
    def training_step(self, batch):
        if self.global_step == 11:
            regroup.report({"own": 1}, step=12)
        return self.weight.sum() * 0 + 3
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
trainer = pl.Trainer(max_steps=20, accumulate_grad_batches=2, barebones=True, accelerator="cpu")
trainer.fit(Model(), torch.utils.data.DataLoader(range(100)))
print("callbacks", trainer.callbacks)`
  })
  const { stdout } = await regroup(["--run-dir=run", "job.py"], { cwd, env }).finished
  expect(stdout).toContain("callbacks []")
  const reports = readEvents(join(cwd, "run")).filter(({ _tag }) => _tag === "Reported")
  expect(reports.map(({ step }) => step)).toEqual([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 12])
  expect(reports.filter(({ metrics }) => metrics.loss)).toMatchObject([
    { step: 0, metrics: { loss: 3 } },
    { step: 10, metrics: { loss: 3 } }
  ])
})
