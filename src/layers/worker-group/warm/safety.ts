import { workerVariables } from "../../../services/Protocol.js"
import type { Environment, RankSpec } from "../launcher.js"
import type { Finding } from "./messages.js"

/** These differ between attempts, or between ranks even where a node has only one. */
const fleeting: ReadonlySet<string> = new Set([
  "RANK",
  "LOCAL_RANK",
  "ROLE_RANK",
  "MASTER_PORT",
  "TORCHELASTIC_RESTART_COUNT",
  "TORCHELASTIC_ERROR_FILE",
  "REGROUP_STACK_FILE",
  workerVariables.attempt,
  // Without it the template starts no probe.
  workerVariables.socket
])

/** What a template may know: the variables that every rank shares, and that are likely to stay. */
export const templateEnvironment = (specs: ReadonlyArray<{ readonly env: Environment }>): Environment =>
  Object.fromEntries(
    Object.entries(specs[0]?.env ?? {}).filter(
      ([name, value]) => !fleeting.has(name) && specs.every(({ env }) => env[name] === value)
    )
  )

/** The variables that the launcher sets for an attempt, on top of the job's. */
export const attemptVariables = (specs: ReadonlyArray<RankSpec>, job: Environment): ReadonlyArray<string> => [
  ...new Set(specs.flatMap(({ env }) => Object.keys(env).filter((name) => env[name] !== job[name])))
]

/** Whether every rank has the value that the template had. */
export const agrees = (variable: string, template: Environment, specs: ReadonlyArray<RankSpec>): boolean =>
  specs.every(({ env }) => env[variable] === template[variable])

/** Why a finding rules out warm starts for the whole job, if it does. */
export const ruledOutBy = (finding: Finding, template: Environment): string | undefined => {
  if (finding._tag === "Read") {
    return finding.variable in template ? undefined : `${finding.module} reads ${finding.variable} when it is imported`
  }
  // Leaving out a late import costs little. Without torch, or without anything, a template is not worth its memory.
  return finding.first || finding.module === "torch"
    ? `the script sets ${finding.variables.join(", ")} before it imports ${finding.module}`
    : undefined
}
