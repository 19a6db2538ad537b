import { spawnSync } from "node:child_process"
import { readFileSync } from "node:fs"
import { join } from "node:path"
import * as FastCheck from "effect/FastCheck"
import { describe, expect, it } from "vitest"
import { expandHostlist } from "../../src/programs/cli/run/hostlist.js"
import { readResult, root, until, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"
import { configure, startSlurm, type Tracker, usableTrackers } from "./slurmCluster.js"

/** Rank 1 crashes once. The job then runs until it is requeued with steps behind it, and makes one more. */
const steps = `
import os, random, signal, time, regroup
rank = os.environ["RANK"]
def note(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\\n")
for number in signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, lambda number, _: note("heard", f"{signal.Signals(number).name} at {rank}"))
if os.environ["REGROUP_ATTEMPT"] == "0" and rank == "1":
    raise ValueError("bad batch")
for made, step in enumerate(regroup.steps(10**6, {"generator": random.Random(0)})):
    regroup.barrier()
    time.sleep(0.2)
    if rank == "0":
        note("steps", step)
    if made == 0 and step > 0:
        break
`

/** Submits the shipped batch file to a cluster with a node for each tracker. */
const submit = async (trackers: ReadonlyArray<Tracker>, sbatchFlags: string, regroupFlags: string) => {
  const cwd = workspace({ "job.py": steps, heard: "", steps: "", "job.log": "" })
  const lines = (file: string) => readFileSync(join(cwd, file), "utf8").split("\n").slice(0, -1)
  const log = () => lines("job.log").join("\n")
  const slurm = await startSlurm(cwd, trackers)
  const file = join(root, "deploy/train.sbatch")
  const id = Number(await slurm(`sbatch --parsable -o job.log ${sbatchFlags} ${file} ${regroupFlags} job.py`))
  const completed = async () => {
    await until(log, async () => (await slurm(`squeue -h -t all -j ${id} -o %T`)) === "COMPLETED\n")
    const result = readResult(join(cwd, `.regroup/slurm-${id}.0`))
    expect(result.status, log()).toBe("succeeded")
    expect(lines("steps"), "each step is made once").toEqual(lines("steps").map((_, step) => `${step}`))
    return result
  }
  return { completed, id, lines, log, slurm }
}

/** Rank 3 crashes once. */
const allReduce = `
import os, socket, torch, torch.distributed as dist
if os.environ["REGROUP_ATTEMPT"] == "0" and os.environ["RANK"] == "3":
    raise ValueError("bad batch")
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
place = "{LOCAL_RANK} of {LOCAL_WORLD_SIZE} on node {GROUP_RANK}".format(**os.environ)
print(f"rank {dist.get_rank()} of {int(total)} is {place}, {socket.gethostname()}")
dist.barrier()
dist.destroy_process_group()
`

describe.skipIf(lacks("slurm"))("Slurm", () => {
  it("expands node lists as Regroup does", () => {
    const env = configure(workspace(), ["n09"])
    const number = FastCheck.tuple(FastCheck.nat(105), FastCheck.nat(4), FastCheck.nat(3))
    const range = number.map(([first, more, width]) =>
      (more === 0 ? [first] : [first, first + more]).map((n) => `${n}`.padStart(width, "0")).join("-")
    )
    const bracket = FastCheck.tuple(
      FastCheck.constantFrom("n", "gpu-", "r2.x"),
      FastCheck.array(range, { minLength: 1, maxLength: 3 })
    ).map(([name, ranges]) => `${name}[${ranges}]`)
    const pattern = FastCheck.oneof(
      FastCheck.constantFrom("login", "n007"),
      FastCheck.array(bracket, { minLength: 1, maxLength: 3 }).map((brackets) => brackets.join(""))
    )
    const lists = FastCheck.sample(FastCheck.array(pattern, { minLength: 1, maxLength: 3 }), { seed: 1, numRuns: 150 })
    for (const list of ["n[2-1]", ...lists.map(String)]) {
      const { stdout } = spawnSync("scontrol", ["show", "hostnames", list], { env: { ...process.env, ...env } })
      expect(expandHostlist(list) ?? [], list).toEqual(`${stdout}`.split("\n").filter(Boolean))
    }
  })
})

describe.skipIf(lacks("slurm") || lacks("namespaces") || lacks("torch"))("on Slurm", () => {
  it("each rank gets a signal once under every tracker, and a requeue from outside loses no step", async ({
    annotate
  }) => {
    // The batch script runs on the first node. Under `cgroup`, its shell alone is signalled.
    const trackers = usableTrackers(workspace()).toReversed()
    await annotate(`The trackers are ${trackers.join(", ")}.`)
    const { completed, id, lines, log, slurm } = await submit(trackers, `-N ${trackers.length}`, "--nproc-per-node 2")
    const ranks = Array.from({ length: 2 * trackers.length }, (_, rank) => rank)
    const moreSteps = (count: number, from = lines("steps").length) =>
      until(log, () => lines("steps").length >= from + count)

    const expected: Array<string> = []
    await moreSteps(1)
    for (const signal of ["SIGUSR1", "SIGUSR2"]) {
      await slurm(`scancel --signal=${signal} ${id}`)
      expected.push(...ranks.map((rank) => `${signal} at ${rank}`))
      await until(log, () => expected.every((line) => lines("heard").includes(line)))
    }
    // Time for a second copy to come.
    await moreSteps(3)
    await slurm(`scontrol requeue ${id}`)

    expect((await completed()).attempts).toMatchObject([
      { worldSize: ranks.length, failure: { ranks: [1], host: "n09" } },
      { outcome: "interrupted" },
      { outcome: "succeeded" }
    ])
    expect(lines("heard").sort()).toEqual(expected)
    expect(log().match(/the job was stopped by SIGTERM/g)).toHaveLength(trackers.length)
  })

  it("the time limit becomes a save and a requeue, which one node asks for", async () => {
    const { completed, id, log, slurm } = await submit(["pgid", "linuxproc"], "--time 1", "--stop-before 50s")
    const outcomes = (await completed()).attempts.map(({ outcome }: { outcome: string }) => outcome)
    expect(outcomes).toContain("interrupted")
    expect(log()).toContain("Slurm's time limit is within 50 s")
    // A slow machine may need several turns.
    const requests = log().match(/asking Slurm to requeue/g)?.length
    expect(await slurm(`scontrol show job ${id}`)).toContain(` Restarts=${requests} `)
  })

  it("a task for each GPU makes one job with no flags of placement, and a node beyond --nnodes is a spare", async () => {
    const bad = `[ $REGROUP_ATTEMPT.$RANK = 0.1 ] || exit 0
until grep -qs "as a spare" .regroup/slurm-2.0/events/*; do sleep 0.1; done; echo GPU is lost >&2; exit 1`
    const cwd = workspace({ "job.py": allReduce, "bad.sh": bad })
    const slurm = await startSlurm(cwd, ["pgid", "pgid", "pgid"])
    const said = await slurm("srun -w n[09-10] --ntasks-per-node 2 regroup --max-restarts 1 job.py")
    expect(said.trim().split("\n").sort()).toEqual([
      "rank 0 of 4 is 0 of 2 on node 0, n09",
      "rank 1 of 4 is 1 of 2 on node 0, n09",
      "rank 2 of 4 is 0 of 2 on node 1, n10",
      "rank 3 of 4 is 1 of 2 on node 1, n10"
    ])

    // The bad node's status fails srun, but not the batch script.
    await slurm(`sbatch --wait -N 3 ${join(root, "deploy/train.sbatch")} --nnodes 2 --no-python sh bad.sh`)
    const { attempts, status } = readResult(join(cwd, ".regroup/slurm-2.0"))
    expect([status, attempts.length]).toEqual(["succeeded", 2])
    expect(attempts[0].notes).toContain(`${attempts[0].failure.host} has a hardware fault, so a spare takes its place.`)
  })
})
