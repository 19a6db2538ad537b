/** What Slurm's variables say about a job, so that `srun regroup train.py` needs no flags. */
import { readlinkSync } from "node:fs"
import { networkInterfaces } from "node:os"
import * as Either from "effect/Either"
import { plural } from "../../../errors/format.js"
import { orNothing } from "../../../layers/platform/files.js"
import type { Environment } from "../../job/executables.js"
import { clip } from "../../views/terminal.js"
import { UsageError } from "../exit.js"
import type { FlagKey } from "./flags.js"
import { expandHostlist } from "./hostlist.js"
import type { NodeRange } from "./values.js"

const count = (text: string | undefined) => (text !== undefined && /^\d{1,10}$/.test(text) ? Number(text) : undefined)

/** The batch, extern and interactive steps have numbers from here up. */
const firstSpecialStep = 0xffff_fff0

/** The step that `srun` started this process in. A shell from `srun --pty` is no job: many are run in it. */
const stepOf = (env: Environment) => {
  const job = count(env.SLURM_JOB_ID)
  const step = count(env.SLURM_STEP_ID)
  if (job === undefined || step === undefined || step >= firstSpecialStep || env.SLURM_PTY_PORT) return undefined
  return { job, step, name: `slurm-${job}.${step}`, tasks: count(env.SLURM_STEP_NUM_TASKS) }
}

type Step = NonNullable<ReturnType<typeof stepOf>>

const inBatchScript = (env: Environment) =>
  count(env.SLURM_JOB_ID) !== undefined && env.ENVIRONMENT === "BATCH" && env.SLURM_STEP_ID === undefined

/** Whether the job's nodes are started by several `srun`, each of which makes a step of its own. */
const spansSteps = ({ tasks }: Step, nodes: NodeRange | undefined) =>
  nodes !== undefined && tasks !== undefined && ((tasks === 1 && nodes.max > 1) || nodes.min > tasks)

/**
 * A name for the run folder that is the same after a requeue. `command` tells apart the jobs of one batch script,
 * which have no step of their own.
 */
export const slurmRunName = (
  env: Environment,
  nodes: NodeRange | undefined,
  command: () => string
): string | undefined => {
  const step = stepOf(env)
  if (step === undefined) return inBatchScript(env) ? `slurm-${env.SLURM_JOB_ID}.batch-${command()}` : undefined
  if (spansSteps(step, nodes)) return `slurm-${step.job}.steps-${command()}`
  const manyTasks = (step.tasks ?? count(env.SLURM_STEP_NUM_NODES) ?? 1) > 1
  return nodes === undefined && manyTasks ? `${step.name}-task${count(env.SLURM_PROCID) ?? 0}` : step.name
}

/** A heterogeneous step sorts its list, and numbers its nodes by component. So a node looks for itself in the list. */
const placeIn = (hosts: ReadonlyArray<string>, env: Environment) => {
  const own = Object.values(networkInterfaces()).flatMap((all = []) => all.filter(({ internal }) => !internal))
  const names = [env.SLURMD_NODENAME, ...own.map(({ address }) => address)]
  const place = hosts.findIndex((host) => names.includes(host))
  return place >= 0 ? `${place}` : (env.SLURM_NODEID ?? env.SLURM_PROCID)
}

/** The node's count in a list such as `8(x3),4`. */
const tasksOnNode = (list: string, node: number) => {
  let next = 0
  for (const [, tasks, times = 1] of list.matchAll(/(\d+)(?:\(x(\d+)\))?/g)) {
    next += Number(times)
    if (node < next) return tasks
  }
  return undefined
}

/** With a task for each GPU, each Regroup has one rank, whose place on its machine only Slurm knows. */
const taskVariables = (env: Environment, hosts: number): Record<string, string> => {
  const { CUDA_VISIBLE_DEVICES: cuda, ROCR_VISIBLE_DEVICES: rocm, SLURM_LOCALID: local, SLURM_NODEID: node = "0" } = env
  const tasks = tasksOnNode(env.SLURM_STEP_TASKS_PER_NODE ?? env.SLURM_TASKS_PER_NODE ?? "", Number(node))
  // A task that is bound to its GPU knows it as number 0.
  if (local === undefined || /^[^,]+$/.test(cuda ?? rocm ?? "")) return {}
  return {
    LOCAL_RANK: local,
    ...(tasks && { LOCAL_WORLD_SIZE: tasks }),
    GROUP_RANK: node,
    GROUP_WORLD_SIZE: `${hosts}`
  }
}

interface Given {
  readonly nnodes: NodeRange | undefined
  readonly oneWorker: boolean
  readonly backend: string
  readonly endpoint: boolean
  /** Whether a flag chooses the backend, a node's rank or the first node. */
  readonly placed: boolean
}

/** Text for the flags of placement, and variables for the rank. `given` is what the user said, which always wins. */
export const slurmDefaults = (
  env: Environment,
  given: Given
): Either.Either<
  { readonly flags: ReadonlyMap<FlagKey, string>; readonly rankEnv?: Record<string, string> },
  UsageError
> =>
  Either.gen(function* () {
    const flags = new Map<FlagKey, string>()
    const step = stepOf(env)
    // In a step on part of an allocation, only the step's own list is right.
    const variable = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"].find((name) => env[name])
    if (step === undefined || variable === undefined || given.nnodes?.max === 1) return { flags }
    const list = env[variable] ?? ""
    const hosts = yield* Either.fromNullable(
      expandHostlist(list),
      () => new UsageError({ message: `${variable} is not a list of nodes: ${JSON.stringify(clip(list, 60))}.` })
    )
    const agents = Math.max(step.tasks ?? 0, hosts.length)
    const crowded = agents > hosts.length
    if (crowded && given.nnodes === undefined && !given.oneWorker) {
      const message =
        `srun started ${agents} tasks on ${plural(hosts.length, "node")}, and each would start the workers of a whole node.\n` +
        "Give srun --ntasks-per-node=1, or leave --nproc-per-node out, or use --standalone for separate jobs."
      return yield* Either.left(new UsageError({ message }))
    }
    const hasSpares = !given.placed && !given.endpoint && agents > (given.nnodes?.max ?? agents)
    if (hasSpares && crowded) {
      const message =
        `srun started ${agents} tasks on ${plural(hosts.length, "node")}, and --nnodes counts each task as a node.\n` +
        "Leave --nnodes out, or give srun --ntasks-per-node=1."
      return yield* Either.left(new UsageError({ message }))
    }
    if ((given.nnodes?.max ?? agents) === 1) return { flags }

    const [name, number] = spansSteps(step, given.nnodes) ? [`slurm-${step.job}`, 0] : [step.name, step.step]
    // Between the ports of the workers' store and the ephemeral range, and different for jobs and steps that may share a first node.
    const port = 30_000 + ((step.job * 31 + number) % 2749)
    const first = hosts.length === 1 && given.nnodes === undefined ? "127.0.0.1" : (hosts[0] ?? "")
    const requeues = count(env.SLURM_RESTART_COUNT) ?? 0
    flags.set("nnodes", `${agents}`)
    // A store that outlives the job may still hold the members from before a requeue.
    flags.set("rdzvId", requeues === 0 ? name : `${name}-requeue${requeues}`)
    // Under `static` each node has a rank, so none can be a spare.
    const backend = hasSpares ? "c10d" : given.backend
    if (hasSpares) flags.set("rdzvBackend", backend)
    if (backend === "static") {
      flags.set("nodeRank", (crowded ? env.SLURM_PROCID : placeIn(hosts, env)) ?? "")
      if (!given.endpoint) flags.set("masterAddr", first).set("masterPort", `${port}`)
    }
    if (backend === "c10d" && !given.endpoint) flags.set("rdzvEndpoint", `${first}:${port}`)
    return crowded && given.oneWorker ? { flags, rankEnv: taskVariables(env, hosts.length) } : { flags }
  })

/** Whether Slurm would signal only a shell around this process, and then kill the rest. */
export const isBehindShell = (env: Environment): boolean =>
  (stepOf(env) !== undefined || inBatchScript(env)) &&
  count(env.SLURM_TASK_PID) === process.ppid &&
  /\/((ba|da|z|k|t?c)?sh|busybox)$/.test(orNothing(() => readlinkSync(`/proc/${process.ppid}/exe`)) ?? "")
