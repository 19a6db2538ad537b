import { execFile, spawnSync } from "node:child_process"
import { randomBytes } from "node:crypto"
import { existsSync, mkdirSync, symlinkSync, writeFileSync } from "node:fs"
import { basename, join } from "node:path"
import { promisify } from "node:util"
import { onTestFinished } from "vitest"
import { words } from "../cli/support.js"
import { bin, until } from "../support/job.js"
import { python } from "../support/tools.js"
import { network } from "./network.js"

/** Slurm's ways to find a step's processes. Only `linuxproc` signals them all. */
export type Tracker = "linuxproc" | "pgid" | "cgroup"

/** Runs `then` with cgroup v1's freezer at `$1`, in a mount namespace of its own. */
const withFreezer = (folder: string, then: string) =>
  spawnSync("unshare", ["-m", "sh", "-c", `mount -t cgroup -o freezer none "$1" && ${then}`, "sh", folder]).status === 0

/** The trackers that this machine can run. Slurm's plug-in for cgroup v2 needs systemd. */
export const usableTrackers = (folder: string): Array<Tracker> =>
  withFreezer(folder, 'test -w "$1/tasks"') ? ["linuxproc", "pgid", "cgroup"] : ["linuxproc", "pgid"]

/** Writes the settings of a host. Only a node reads the tracker's, so one cluster can have all three. */
export const configure = (folder: string, nodes: ReadonlyArray<string>, tracker: Tracker = "linuxproc") => {
  const settings = [
    "ClusterName=test SlurmctldHost=head SlurmUser=root SlurmdUser=root AuthType=auth/munge CredType=cred/munge",
    `AuthInfo=socket=${folder}/munge.socket,cred_expire=5 StateSaveLocation=${folder}/state DebugFlags=NO_CONF_HASH`,
    `SlurmctldPidFile=${folder}/head.pid SlurmdPidFile=${folder}/%n.pid SlurmdSpoolDir=${folder}/spool-%n`,
    `ProctrackType=proctrack/${tracker} TaskPlugin=task/none JobAcctGatherType=jobacct_gather/none MpiDefault=none`,
    "SelectType=select/cons_tres SlurmdParameters=config_overrides ReturnToService=2 KillWait=60 MailProg=/bin/true",
    "SchedulerParameters=sched_interval=1,batch_sched_delay=0"
  ].flatMap(words)
  const machines = [`NodeName=${nodes} CPUs=2`, "PartitionName=all Nodes=ALL Default=YES State=UP"]
  const file = join(folder, `slurm-${tracker}.conf`)
  writeFileSync(file, `${[...settings, ...machines].join("\n")}\n`)
  writeFileSync(join(folder, "cgroup.conf"), `CgroupPlugin=cgroup/v1\nCgroupMountpoint=${folder}/cgroup\n`)
  return { SLURM_CONF: file }
}

/** A shell's commands that give a node a freezer cgroup of the test's own for its root. */
const ownCgroup = (folder: string) => {
  const [all, root] = [join(folder, "freezer"), join(folder, "cgroup/freezer")]
  const own = join(all, basename(folder))
  for (const each of [all, root]) mkdirSync(each, { recursive: true })
  onTestFinished(async () => {
    await until("the cgroups to go", () => withFreezer(all, `find ${own} -depth -type d -exec rmdir {} +`), 10_000)
  })
  return `mount -t cgroup -o freezer none ${all} && mkdir ${own} && mount --bind ${own} ${root} &&`
}

/** A controller, and a node from `n09` on for each tracker. Each is on a host of its own, with `regroup` on its PATH. */
export const startSlurm = async (cwd: string, trackers: ReadonlyArray<Tracker>) => {
  const names = trackers.map((_, index) => `n${`${9 + index}`.padStart(2, "0")}`)
  // Before the hosts are made, so that its clean-up comes after theirs.
  const mountCgroup = trackers.includes("cgroup") ? ownCgroup(cwd) : ""
  const [head, ...nodes] = network(["head", ...names])
  const envFor = (tracker?: Tracker) => ({
    ...process.env,
    ...configure(cwd, names, tracker),
    PATH: `${cwd}/bin:${process.env.PATH}`,
    PYTHON_EXEC: python,
    XDG_CONFIG_HOME: join(cwd, "config")
  })
  const [env, ...nodeEnvs] = [envFor(), ...trackers.map(envFor)]
  mkdirSync(join(cwd, "bin"))
  symlinkSync(bin, join(cwd, "bin/regroup"))
  writeFileSync(join(cwd, "munge.key"), randomBytes(128), { mode: 0o600 })
  const files = `-S ${cwd}/munge.socket --key-file ${cwd}/munge.key --pid-file ${cwd}/munge.pid --seed-file ${cwd}/seed`
  const munge = head.start("munged", words(`-F -f ${files}`))
  await until(munge.output, () => existsSync(join(cwd, "munge.socket")))
  const daemons = [
    head.start("slurmctld", ["-D"], { cwd, env }),
    ...nodes.map((node, index) => {
      const command = `${trackers[index] === "cgroup" ? mountCgroup : ""} exec slurmd -D -N ${node.name}`
      return node.start("sh", ["-c", command], { cwd, env: nodeEnvs[index] })
    })
  ]
  const slurm = async (line: string) => (await promisify(execFile)(...head.inside(...words(line)), { cwd, env })).stdout
  await until(
    () => daemons.map(({ output }) => output()).join("\n"),
    async () => (await slurm("sinfo -h -o %D,%t").catch(() => "")) === `${nodes.length},idle\n`
  )
  return slurm
}
