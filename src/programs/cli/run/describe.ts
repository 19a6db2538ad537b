/** Turns a plan into the description of its job, once the nodes have met and agreed on a run folder. */
import { join } from "node:path"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { JobError } from "../../../errors/job.js"
import * as LocalRendezvous from "../../../layers/rendezvous/LocalRendezvous.js"
import type { RankTable } from "../../job/devices.js"
import type { Workers } from "../../job/workers.js"
import type { Job } from "../../job.js"
import type { CommandError } from "../exit.js"
import type { Meeting } from "./cluster.js"
import { ignoredSignals } from "./flags.js"
import { awaitFolder, chooseRunDir } from "./folder.js"
import type { Plan } from "./plan.js"
import { countWorkers } from "./workerCount.js"

const meet = Effect.fnUntraced(function* (plan: Plan): Effect.fn.Return<Meeting, CommandError | JobError, Scope.Scope> {
  const { runName, topology } = plan
  if (topology._tag === "OneNode") return { runName, layer: LocalRendezvous.layer({ master: topology }) }
  const { meetOthers } = yield* Effect.promise(() => import("./cluster.js"))
  return yield* meetOthers(plan, topology)
})

const workersOf = ({ args, flags, program, rankEnv }: Plan, caller: string | undefined): Workers => ({
  _tag: "Processes",
  program,
  args,
  caller,
  rankEnv,
  ignoredSignals: ignoredSignals(flags),
  rankMacro: true,
  telemetry: false,
  role: flags.role,
  signalsToHandle: flags.signalsToHandle.join(","),
  virtualLocalRank: flags.virtualLocalRank,
  numaBinding: flags.numaBinding,
  redirects: flags.redirects,
  tee: flags.tee,
  localRanksFilter: flags.localRanksFilter.length === 0 ? undefined : flags.localRanksFilter,
  duplicateStdoutFilters: flags.duplicateStdoutFilters,
  duplicateStderrFilters: flags.duplicateStderrFilters,
  prefixTemplate: process.env.TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE || undefined
})

const rankTableOf = ({ flags, rankTable, topology }: Plan, runDir: string): RankTable | undefined => {
  if (rankTable === undefined) return undefined
  const { faultFile, nprocPerNode, replicaSize, restoreRanks, serverId, shardGroups } = flags
  return {
    rankTable,
    faultFile,
    replicaSize,
    restoreRanks,
    serverId,
    shardGroups,
    directory: join(runDir, "rank_tables"),
    spansServers: topology._tag !== "OneNode",
    overridesCount: nprocPerNode !== undefined
  }
}

export const describeJob = Effect.fnUntraced(function* (plan: Plan, warn: (message: string) => Effect.Effect<void>) {
  const { nnodes } = plan.flags
  const worldSize = yield* countWorkers(plan, warn)
  const meeting = yield* meet(plan)
  const runDir = yield* chooseRunDir(plan, meeting.runName)
  yield* awaitFolder(runDir, warn)
  const caller = process.env.REGROUP_CALLER
  // The ranks must not inherit it: a job that one of them starts has no such caller.
  delete process.env.REGROUP_CALLER
  return {
    settings: { ...plan.settings, worldSize, runDir },
    workers: workersOf(plan, caller),
    rendezvous: meeting.layer,
    elastic: nnodes.min < nnodes.max,
    rankTable: rankTableOf(plan, runDir),
    identity: { runId: plan.runId, job: meeting.instance }
  } satisfies Omit<Job, "subscribers">
})
