import { readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { readEvents, readResult, regroup, root, until, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

const eventsOf = (runDir: string, tag: string) => readEvents(runDir).filter(({ _tag }) => _tag === tag)

describe.skipIf(lacks("torch"))("with PyTorch", () => {
  it("the torch.save example ends with the same weights after a kill and a pre-emption", async () => {
    const cwd = workspace()
    const example = join(root, "examples/checkpoint_torch_save.py")
    const run = (name: string, steps: number) =>
      regroup(
        [
          "--nproc-per-node=2",
          "--max-restarts=1",
          `--run-dir=${name}`,
          example,
          `--steps=${steps}`,
          `--weights=${name}.json`
        ],
        { cwd }
      )
    const runDir = join(cwd, "disturbed")
    const pidOf = (attempt: number, rank: number) =>
      eventsOf(runDir, "RankStarted").find((event) => event.attempt === attempt && event.rank === rank).pid

    const job = run("disturbed", 10 ** 9)
    await job.waitFor(/saved step 20/)
    process.kill(pidOf(0, 1), "SIGKILL")
    await until("a save of the second attempt", () => eventsOf(runDir, "CheckpointCommitted").at(-1).attempt === 1)
    for (const pid of [pidOf(1, 0), pidOf(1, 1), job.pid]) process.kill(pid, "SIGTERM")
    expect((await job.finished).code).toBe(143)
    const { step } = eventsOf(runDir, "CheckpointCommitted").at(-1)
    expect(step).toBeGreaterThanOrEqual(eventsOf(runDir, "Reported").at(-1).step)

    const ends = await Promise.all(["disturbed", "calm"].map((name) => run(name, step + 15).finished))
    expect(ends).toMatchObject([
      { code: 0, stderr: expect.stringContaining(`checkpoint of step ${step}`) },
      { code: 0 }
    ])
    expect(readFileSync(join(cwd, "disturbed.json"), "utf8")).toBe(readFileSync(join(cwd, "calm.json"), "utf8"))
  })

  it("the torch.distributed.checkpoint example resumes at another size", async () => {
    const cwd = workspace()
    const run = (ranks: number, steps: number) =>
      regroup(
        [`--nproc-per-node=${ranks}`, "--run-dir=run", join(root, "examples/checkpoint_dcp.py"), `--steps=${steps}`],
        { cwd }
      ).finished
    const [, sum] = (await run(2, 10)).stdout.match(/saved step 10: (.*)/) ?? []
    expect(await run(1, 12)).toMatchObject({
      code: 0,
      stdout: expect.stringContaining(`loaded step 10: ${sum}\nsaved step 12`)
    })
  })

  it("a DataLoader outlasts a signal to every process, and delays neither a restart nor the exit", async () => {
    const cwd = workspace({
      "train.py": `
import os, torch, regroup
class Pids(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield os.getpid()
loader = torch.utils.data.DataLoader(Pids(), num_workers=1, persistent_workers=True)
regroup.latest_checkpoint()
after = 0
for step, pid in enumerate(loader):
    after += regroup.should_stop()
    if step == 0:
        print("attempt", os.environ["REGROUP_ATTEMPT"], os.getpid(), int(pid))
    if after == 50:
        with regroup.checkpoint(step):
            pass
        break
`
    })
    const job = regroup(["--run-dir=run", "--max-restarts=1", "--shutdown-timeout=1h", "train.py"], { cwd })
    process.kill(Number((await job.waitFor(/attempt 0 (\d+) /))[1]), "SIGKILL")
    const [, rank, loader] = (await job.waitFor(/attempt 1 (\d+) (\d+)\n/)).map(Number)
    for (const pid of [loader, rank, job.pid]) process.kill(pid, "SIGTERM")
    expect((await job.finished).code).toBe(143)
    expect(eventsOf(join(cwd, "run"), "CheckpointCommitted")).toHaveLength(1)
    expect(readResult(join(cwd, "run")).attempts).toHaveLength(2)
  })
})
