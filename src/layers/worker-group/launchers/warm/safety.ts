import { workerVariables } from "../../../../services/Protocol.js"
import type { Environment, RankSpec } from "../../spec/launcher.js"

/** Without these a template, and any Python that one of its packages runs, starts no probe. */
const probeVariables: ReadonlyArray<string> = [workerVariables.socket, "REGROUP_STACK_FILE"]

/** The variables that are new in each attempt. A module that reads one as it is imported is left to the ranks. */
export const fleetingVariables: ReadonlyArray<string> = [
  "MASTER_PORT",
  "TORCHELASTIC_RESTART_COUNT",
  "TORCHELASTIC_ERROR_FILE",
  "REGROUP_TORCH_STORE",
  "REGROUP_IMPORT_LOG",
  "REGROUP_SLOT",
  workerVariables.attempt,
  ...probeVariables
]

/** Native code reads it as it is loaded, and it changes only with the number of ranks on the node. */
export const threadsVariable = "OMP_NUM_THREADS"

/** The launcher sets these for an attempt, but a template can know them. */
const steadyVariables: ReadonlyArray<string> = [threadsVariable, "TORCHELASTIC_RUN_ID"]

/** A template has the first rank's variables, so that a module which walks them finds all that it would in a rank. */
export const templateEnvironment = (env: Environment): Environment =>
  Object.fromEntries(Object.entries(env).filter(([name]) => !probeVariables.includes(name)))

/** A scheduler may have given the launcher these, with the values that its first ranks happen to get. */
const placeVariables: ReadonlyArray<string> = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"]

/** The variables that differ between ranks, or after a resize. Each rank's spare imports the modules that read one. */
export const ownVariables = (specs: ReadonlyArray<RankSpec>, job: Environment): ReadonlyArray<string> =>
  [...new Set(specs.flatMap(({ env }) => Object.keys(env)))].filter(
    (name) =>
      placeVariables.includes(name) ||
      (specs.some(({ env }) => env[name] !== job[name]) &&
        !fleetingVariables.includes(name) &&
        !steadyVariables.includes(name))
  )
