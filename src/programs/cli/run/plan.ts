/** A command line, checked and turned into the one value from which its job is described. */
import { createHash, randomUUID } from "node:crypto"
import * as Either from "effect/Either"
import { flagName } from "../../../errors/settings.js"
import type { Program } from "../../../layers/worker-group/spec/options.js"
import type { JobSettings } from "../../../services/Settings.js"
import type { Environment } from "../../job/executables.js"
import { UsageError } from "../exit.js"
import type { Flags } from "./flags.js"
import { chooseProgram } from "./program.js"
import { slurmRunName } from "./slurm.js"
import { chooseFlags } from "./sources.js"
import type { CommandLine } from "./split.js"
import {
  chooseTopology,
  isStandalone,
  type RendezvousConf,
  readConf,
  type Topology,
  topologyWarnings
} from "./topology.js"
import { unattendedWarnings } from "./unattended.js"

export interface Plan {
  readonly flags: Flags
  readonly program: Program
  /** The program's own arguments, untouched. */
  readonly args: ReadonlyArray<string>
  readonly settings: JobSettings
  /** The file of the rank table that places the workers, if one does. */
  readonly rankTable: string | undefined
  readonly topology: Topology
  readonly rendezvousConf: RendezvousConf
  /** As in torchrun: `--rdzv-id`, else `none`; random for a standalone job. */
  readonly runId: string
  /** This node's proposal for the name of the run folder. */
  readonly runName: string
  /** Variables of the one rank that only the scheduler knows. */
  readonly rankEnv: Readonly<Record<string, string>> | undefined
  /** Input that is odd, but no reason to refuse the job. */
  readonly warnings: ReadonlyArray<string>
}

const checkPlugIns = ({ eventLogHandler = "null", logsSpecs = "default" }: Flags): Either.Either<void, UsageError> => {
  const refuse = (given: string, instead: string) =>
    Either.left(
      new UsageError({ message: `${given} names a Python plug-in of torchrun, which Regroup cannot load.\n${instead}` })
    )
  if (logsSpecs !== "default") {
    return refuse(
      `--logs-specs ${logsSpecs}`,
      "Every rank's output is kept in the run folder: see --run-dir and --tee."
    )
  }
  return eventLogHandler === "null" || eventLogHandler === "console"
    ? Either.void
    : refuse(`--event-log-handler ${eventLogHandler}`, "The job's events are in the run folder, under events/.")
}

const rankTableFlags = ["replicaSize", "restoreRanks", "shardGroups", "faultFile", "serverId"] as const

/** Ascend's images set `RANK_TABLE_FILE` for every job, so it counts only beside a flag that needs a table. */
const chooseRankTable = (flags: Flags, env: Environment): Either.Either<string | undefined, UsageError> => {
  const needing = rankTableFlags.find((key) => flags[key] !== undefined)
  if (flags.rankTable !== undefined || needing === undefined) return Either.right(flags.rankTable)
  const message = `${flagName(needing)} needs a rank table: give --rank-table, or set RANK_TABLE_FILE.`
  return env.RANK_TABLE_FILE ? Either.right(env.RANK_TABLE_FILE) : Either.left(new UsageError({ message }))
}

/** Sorts by time, and is still unique among jobs that start together. */
const freshName = (now: Date) =>
  `${now.toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-")}-${randomUUID().slice(0, 8)}`

export const makePlan = ({ given, rest }: CommandLine, env: Environment, now: Date): Either.Either<Plan, UsageError> =>
  Either.gen(function* () {
    const { flags, isSet, rankEnv, settings } = yield* chooseFlags(given, env)
    const [target, ...args] = rest
    if (!target) {
      const message = "no program was given.\nUsage: regroup [options] PROGRAM [ARGS...]. See regroup --help."
      return yield* Either.left(new UsageError({ message }))
    }
    yield* checkPlugIns(flags)
    const topology = yield* chooseTopology(flags)
    const rendezvousConf = yield* readConf(flags)
    const program = yield* chooseProgram(target, flags, env)
    // On one node torchrun's limit for joining never runs out, so it must not limit anything else.
    const joinTimeout =
      isSet("startupTimeout") || topology._tag === "OneNode"
        ? undefined
        : (rendezvousConf.join_timeout ?? rendezvousConf.timeout)
    const command = () => createHash("sha256").update(rest.join("\0")).digest("hex").slice(0, 8)
    return {
      flags,
      program,
      args,
      settings: { ...settings, startupTimeout: joinTimeout ?? settings.startupTimeout },
      rankTable: yield* chooseRankTable(flags, env),
      topology,
      rendezvousConf,
      runId: isStandalone(flags) ? randomUUID() : (flags.rdzvId ?? "none"),
      runName: slurmRunName(env, topology._tag === "OneNode" ? undefined : flags.nnodes, command) ?? freshName(now),
      rankEnv,
      warnings: [...topologyWarnings(flags), ...unattendedWarnings(flags, settings, env)]
    }
  })
