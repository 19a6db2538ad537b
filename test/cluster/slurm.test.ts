import { execFile, spawnSync } from "node:child_process"
import { randomBytes } from "node:crypto"
import { existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { promisify } from "node:util"
import * as FastCheck from "effect/FastCheck"
import { describe, expect, it } from "vitest"
import { expandHostlist } from "../../src/programs/cli/run/hostlist.js"
import { words } from "../cli/support.js"
import { bin, readResult, root, until, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { network } from "./network.js"

const configure = (folder: string) => {
  const settings = [
    "ClusterName=test SlurmctldHost=head SlurmUser=root SlurmdUser=root AuthType=auth/munge CredType=cred/munge",
    `AuthInfo=socket=${folder}/munge.socket,cred_expire=5 StateSaveLocation=${folder}/state`,
    `SlurmctldPidFile=${folder}/head.pid SlurmdPidFile=${folder}/%n.pid SlurmdSpoolDir=${folder}/spool-%n`,
    "ProctrackType=proctrack/linuxproc TaskPlugin=task/none JobAcctGatherType=jobacct_gather/none MpiDefault=none",
    "SelectType=select/cons_tres SlurmdParameters=config_overrides ReturnToService=2 KillWait=20 MailProg=/bin/true",
    "SchedulerParameters=sched_interval=1,batch_sched_delay=0"
  ].flatMap(words)
  const machines = ["NodeName=n[09-10] CPUs=1", "PartitionName=all Nodes=ALL Default=YES State=UP"]
  writeFileSync(join(folder, "slurm.conf"), `${[...settings, ...machines].join("\n")}\n`)
  writeFileSync(join(folder, "cgroup.conf"), "CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
  return { SLURM_CONF: join(folder, "slurm.conf") }
}

/** A controller and two nodes, each on a host of its own, with `regroup` on their PATH. */
const startSlurm = async (cwd: string) => {
  const [head, ...nodes] = network(["head", "n09", "n10"])
  const env = {
    ...process.env,
    ...configure(cwd),
    PATH: `${cwd}/bin:${process.env.PATH}`,
    PYTHON_EXEC: python,
    XDG_CONFIG_HOME: join(cwd, "config")
  }
  mkdirSync(join(cwd, "bin"))
  symlinkSync(bin, join(cwd, "bin/regroup"))
  writeFileSync(join(cwd, "munge.key"), randomBytes(128), { mode: 0o600 })
  const files = `-S ${cwd}/munge.socket --key-file ${cwd}/munge.key --pid-file ${cwd}/munge.pid --seed-file ${cwd}/seed`
  const munge = head.start("munged", words(`-F -f ${files}`))
  await until(munge.output, () => existsSync(join(cwd, "munge.socket")))
  const daemons = [
    head.start("slurmctld", ["-D"], { cwd, env }),
    ...nodes.map((node) => node.start("slurmd", ["-D", "-N", node.name], { cwd, env }))
  ]
  const slurm = async (line: string) => (await promisify(execFile)(...head.inside(...words(line)), { cwd, env })).stdout
  await until(
    () => daemons.map(({ output }) => output()).join("\n"),
    async () => (await slurm("sinfo -h -o %D,%t").catch(() => "")) === "2,idle\n"
  )
  return slurm
}

/** The first run crashes once, and then waits to be requeued. */
const job = `
import os, signal, socket, time, torch, torch.distributed as dist
def say(text):
    with open("said", "a") as file:
        file.write(f"{text}\\n")
signal.signal(signal.SIGUSR1, lambda *_: say(f"USR1 at {rank}"))
dist.init_process_group("gloo")
rank, total = dist.get_rank(), torch.ones(1)
dist.all_reduce(total)
if "SLURM_RESTART_COUNT" in os.environ:
    say(f"rank {rank} of {int(total)} finished on {socket.gethostname()}")
    dist.barrier()
    dist.destroy_process_group()
elif os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and rank == 1:
    raise ValueError("bad batch")
else:
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        say(f"rank {rank} waits")
    time.sleep(1000)
`

describe.skipIf(lacks("slurm"))("Slurm", () => {
  it("expands node lists as Regroup does", () => {
    const env = configure(workspace())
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

  it.skipIf(lacks("namespaces") || lacks("torch"))(
    "runs the example on two nodes with no flags of placement, through a crash, a signal and a requeue",
    async () => {
      const cwd = workspace({ "job.py": job, said: "", "job.log": "" })
      const read = (file: string) => readFileSync(join(cwd, file), "utf8")
      const said = (count: number) =>
        until(
          () => `${count} lines:\n${read("said")}\n${read("job.log")}`,
          () => read("said").split("\n").length > count
        )
      const slurm = await startSlurm(cwd)
      const id = Number(await slurm(`sbatch --parsable -o job.log ${join(root, "deploy/train.sbatch")} job.py`))
      await said(2)
      await slurm(`scancel --signal=USR1 ${id}`)
      await said(4)
      await slurm(`scontrol requeue ${id}`)
      await said(6)
      await until("the job's end", async () => (await slurm(`squeue -h -t all -j ${id} -o %T`)) === "COMPLETED\n")

      expect(read("said").trim().split("\n").sort()).toEqual([
        "USR1 at 0",
        "USR1 at 1",
        "rank 0 of 2 finished on n09",
        "rank 0 waits",
        "rank 1 of 2 finished on n10",
        "rank 1 waits"
      ])
      expect(readResult(join(cwd, `.regroup/slurm-${id}.0`)), read("job.log")).toMatchObject({
        status: "succeeded",
        attempts: [
          { attempt: 0, worldSize: 2, failure: { ranks: [1], host: "n10" } },
          { attempt: 1, outcome: "interrupted" },
          { attempt: 2, outcome: "succeeded" }
        ]
      })
    }
  )
})
