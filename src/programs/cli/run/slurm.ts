/** What Slurm's variables say about a job, so that `srun regroup train.py` needs no flags. */
import * as Either from "effect/Either"
import type { Environment } from "../../job/executables.js"
import { clip } from "../../views/terminal.js"
import { UsageError } from "../exit.js"
import type { FlagKey } from "./flags.js"
import { expandHostlist } from "./hostlist.js"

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

const inBatchScript = (env: Environment) =>
  count(env.SLURM_JOB_ID) !== undefined && env.ENVIRONMENT === "BATCH" && env.SLURM_STEP_ID === undefined

/** Slurm signals every process of a step. Of a batch script's processes it signals only the first. */
export const slurmSignalsRanks = (env: Environment): boolean => env.SLURM_JOB_ID !== undefined && !inBatchScript(env)

/**
 * A name for the run folder that is the same after a requeue. `command` tells apart the jobs of one batch script,
 * which have no step of their own.
 */
export const slurmRunName = (env: Environment, oneNode: boolean, command: () => string): string | undefined => {
  const step = stepOf(env)
  if (step === undefined) return inBatchScript(env) ? `slurm-${env.SLURM_JOB_ID}.batch-${command()}` : undefined
  const manyTasks = (step.tasks ?? count(env.SLURM_STEP_NUM_NODES) ?? 1) > 1
  return oneNode && manyTasks ? `${step.name}-task${count(env.SLURM_PROCID) ?? 0}` : step.name
}

/** Text for the flags of placement. `given` is what the user said, which always wins over these. */
export const slurmDefaults = (
  env: Environment,
  given: { readonly nnodes: number | undefined; readonly backend: string; readonly endpoint: boolean }
): Either.Either<ReadonlyMap<FlagKey, string>, UsageError> =>
  Either.gen(function* () {
    const defaults = new Map<FlagKey, string>()
    const step = stepOf(env)
    // In a step on part of an allocation, only the step's own list is right.
    const variable = ["SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"].find((name) => env[name])
    if (step === undefined || variable === undefined || given.nnodes === 1) return defaults
    const list = env[variable] ?? ""
    const hosts = yield* Either.fromNullable(
      expandHostlist(list),
      () => new UsageError({ message: `${variable} is not a list of nodes: ${JSON.stringify(clip(list, 60))}.` })
    )
    const crowded = (step.tasks ?? 0) > hosts.length
    if (crowded && given.nnodes === undefined) {
      const message =
        `srun started ${step.tasks} tasks on ${hosts.length} ${hosts.length === 1 ? "node" : "nodes"}, and Regroup takes one task a node.\n` +
        "Give srun --ntasks-per-node=1 and Regroup --nproc-per-node, or use --standalone for separate jobs."
      return yield* Either.left(new UsageError({ message }))
    }
    if ((given.nnodes ?? hosts.length) === 1) return defaults

    // Between the ports of the workers' store and the ephemeral range, and different for jobs and steps that may share a first node.
    const port = 30_000 + ((step.job * 31 + step.step) % 2749)
    const requeues = count(env.SLURM_RESTART_COUNT) ?? 0
    defaults.set("nnodes", `${hosts.length}`)
    // A store that outlives the job may still hold the members from before a requeue.
    defaults.set("rdzvId", requeues === 0 ? step.name : `${step.name}-requeue${requeues}`)
    if (given.backend === "static") {
      defaults.set("nodeRank", (crowded ? env.SLURM_PROCID : (env.SLURM_NODEID ?? env.SLURM_PROCID)) ?? "")
      if (!given.endpoint) defaults.set("masterAddr", hosts[0] ?? "").set("masterPort", `${port}`)
    }
    if (given.backend === "c10d" && !given.endpoint) defaults.set("rdzvEndpoint", `${hosts[0]}:${port}`)
    return defaults
  })
