import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type { JobError } from "../../errors/job.js"
import type { Feed } from "../../layers/journal/feed.js"
import * as NodeWorkerGroup from "../../layers/worker-group/NodeWorkerGroup.js"
import type { ProcessOptions } from "../../layers/worker-group/spec/options.js"
import type { Journal } from "../../services/Journal.js"
import type { WorkerGroup } from "../../services/WorkerGroup.js"
import type { CommandError } from "../cli/exit.js"
import type { Job } from "../cli/run/plan.js"

const processOptions = ({ args, flags, program, runDir }: Job): ProcessOptions => ({
  program,
  args,
  runDir,
  rankMacro: true,
  role: flags.role,
  maxRestarts: flags.maxRestarts,
  signalsToHandle: flags.signalsToHandle.join(","),
  virtualLocalRank: flags.virtualLocalRank,
  numaBinding: flags.numaBinding,
  grace: flags.shutdownTimeout,
  redirects: flags.redirects,
  tee: flags.tee,
  localRanksFilter: flags.localRanksFilter.length === 0 ? undefined : flags.localRanksFilter,
  duplicateStdoutFilters: flags.duplicateStdoutFilters,
  duplicateStderrFilters: flags.duplicateStderrFilters,
  prefixTemplate: process.env.TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE || undefined
})

export const workersLayer = (job: Job): Layer.Layer<WorkerGroup, CommandError | JobError, Journal | Feed> => {
  const options = processOptions(job)
  const caller = process.env.REGROUP_CALLER
  if (caller !== undefined) {
    // A job that one of the ranks starts has no such caller.
    delete process.env.REGROUP_CALLER
    const load = Effect.promise(() => import("./caller.js"))
    return Layer.unwrapEffect(Effect.map(load, ({ callerLayer }) => callerLayer(options, caller)))
  }
  const { warm, maxRestarts } = job.flags
  // A job of varying size restarts for free, whatever its budget.
  const mayRestart = maxRestarts !== 0 || job.flags.nnodes.min < job.flags.nnodes.max
  if (warm === "off" || (warm === "auto" && !mayRestart)) return NodeWorkerGroup.layer(options)
  return Layer.unwrapEffect(
    Effect.map(
      Effect.promise(() => import("../../layers/worker-group/WarmWorkerGroup.js")),
      ({ layer }) => layer({ ...options, warmFirst: warm === "on" })
    )
  )
}
