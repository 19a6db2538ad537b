/** A command line, checked and turned into the one value from which a job is wired. */
import { createHash, randomUUID } from "node:crypto"
import * as Either from "effect/Either"
import type { Program } from "../../../layers/worker-group/spec/options.js"
import type { Settings } from "../../../services/Settings.js"
import { UsageError } from "../exit.js"
import type { Flags } from "./flags.js"
import { chooseProgram } from "./program.js"
import { type Environment, slurmRunName } from "./slurm.js"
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

export interface Plan {
  readonly flags: Flags
  readonly program: Program
  /** The program's own arguments, untouched. */
  readonly args: ReadonlyArray<string>
  readonly settings: Settings
  readonly topology: Topology
  readonly rendezvousConf: RendezvousConf
  /** As in torchrun: `--rdzv-id`, else `none`; random for a standalone job. */
  readonly runId: string
  /** This node's proposal for the name of the run folder. */
  readonly runName: string
  /** Input that is odd, but no reason to refuse the job. */
  readonly warnings: ReadonlyArray<string>
}

/** A plan, once its nodes have agreed on a run folder. */
export interface Job extends Plan {
  /** An absolute path. */
  readonly runDir: string
  /** `--nproc-per-node` as a number. */
  readonly workers: number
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

/** Sorts by time, and is still unique among jobs that start together. */
const freshName = (now: Date) =>
  `${now.toISOString().slice(0, 19).replace(/[-:]/g, "").replace("T", "-")}-${randomUUID().slice(0, 8)}`

export const makePlan = ({ given, rest }: CommandLine, env: Environment, now: Date): Either.Either<Plan, UsageError> =>
  Either.gen(function* () {
    const { flags, isSet } = yield* chooseFlags(given, env)
    const [target, ...args] = rest
    if (!target) {
      const message = "no program was given.\nUsage: regroup [options] PROGRAM [ARGS...]. See regroup --help."
      return yield* Either.left(new UsageError({ message }))
    }
    yield* checkPlugIns(flags)
    const topology = yield* chooseTopology(flags)
    const rendezvousConf = yield* readConf(flags)
    const program = yield* chooseProgram(target, flags, env)
    const joinTimeout = isSet("startupTimeout") ? undefined : (rendezvousConf.join_timeout ?? rendezvousConf.timeout)
    const command = () => createHash("sha256").update(rest.join("\0")).digest("hex").slice(0, 8)
    return {
      flags,
      program,
      args,
      settings: {
        monitorInterval: flags.monitorInterval,
        hangWarn: flags.hangWarn,
        collectiveTimeout: flags.collectiveTimeout,
        // On one node torchrun's limit for joining never runs out, so it must not limit anything else.
        startupTimeout: (topology._tag === "OneNode" ? undefined : joinTimeout) ?? flags.startupTimeout,
        initTimeout: flags.initTimeout,
        healthCheckTimeout: flags.healthCheckTimeout,
        progressTimeout: flags.progressTimeout,
        outputTimeout: flags.outputTimeout,
        shutdownTimeout: flags.shutdownTimeout,
        fatalExitCodes: flags.fatalExitCodes
      },
      topology,
      rendezvousConf,
      runId: isStandalone(flags) ? randomUUID() : (flags.rdzvId ?? "none"),
      runName: slurmRunName(env, topology._tag === "OneNode", command) ?? freshName(now),
      warnings: topologyWarnings(flags)
    }
  })
