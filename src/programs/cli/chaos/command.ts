import { basename } from "node:path"
import * as Duration from "effect/Duration"
import * as Either from "effect/Either"
import { flagName } from "../../../errors/settings.js"
import { UsageError } from "../exit.js"
import { allFlags } from "../run/flags.js"
import { makePlan } from "../run/plan.js"
import { split } from "../run/split.js"

/** Stands for a folder that is new for each job, so that one job does not resume from another's files. */
export const placeholder = "{out}"

export const fillIn = (text: string, out: string): string => text.replaceAll(placeholder, () => out)

interface Placed {
  readonly runDir: string
  readonly out: string
  readonly disturbed: boolean
  /** Where its nodes meet. */
  readonly port: number
}

/** Each is a process with ranks of its own. */
const maxNodes = 32

export interface JobCommand {
  /** The arguments of `regroup` for one node. A job that gets faults (`disturbed`) restarts at once, and without limit. */
  readonly args: (job: Placed, node: number) => Array<string>
  readonly nodes: number
  readonly usesPlaceholder: boolean
}

const withoutLauncher = (words: ReadonlyArray<string>) => {
  const rest = ["regroup", "torchrun"].includes(basename(words[0] ?? "")) ? words.slice(1) : words
  return rest[0] === "run" ? rest.slice(1) : rest
}

/** Checks the user's command line as `regroup run` would, before anything starts. */
export const readCommand = (words: ReadonlyArray<string>, now: Date): Either.Either<JobCommand, UsageError> =>
  Either.gen(function* () {
    const refuse = (message: string) => Either.left(new UsageError({ message }))
    if (words.length === 0)
      return yield* refuse("chaos needs a job: regroup chaos [options] -- [flags] PROGRAM [ARGS...]")
    const line = yield* split(withoutLauncher(words))
    const { flags, settings, topology } = yield* makePlan(line, process.env, now)
    const nodes = topology._tag === "OneNode" ? 1 : flags.nnodes.max
    if (nodes > maxNodes) return yield* refuse(`chaos runs ${maxNodes} nodes at most, and --nnodes allows ${nodes}.`)
    if (line.given.has("runDir"))
      return yield* refuse("chaos makes a run folder for each job: use its --dir, not --run-dir.")
    if (settings.checkpoints.directory?.includes(placeholder) === false) {
      return yield* refuse(
        `each job needs checkpoints of its own: leave --checkpoint-dir out, or put ${placeholder} in it.`
      )
    }
    // Without a deadline nothing would end an attempt with a frozen rank.
    const hasDeadline = [settings.healthCheckTimeout, settings.collectiveTimeout].some(
      (limit) => limit !== "auto" && Duration.isFinite(limit)
    )
    const forFaults = { maxRestarts: "-1", restartBackoff: "off", ...(!hasDeadline && { healthCheckTimeout: "5s" }) }
    // Whatever store the command names, the nodes meet on this machine. All are needed, so the job keeps its size.
    const onLoopback = (port: number, node: number) => ({
      ...{ nnodes: `${nodes}`, nodeRank: `${node}`, rdzvBackend: "static", rdzvConf: `is_host=${node === 0}` },
      ...{ rdzvEndpoint: `127.0.0.1:${port}`, localAddr: "127.0.0.1" }
    })
    return {
      nodes,
      usesPlaceholder: words.some((word) => word.includes(placeholder)),
      args: ({ disturbed, out, port, runDir }, node) => {
        const own = { ...(disturbed && forFaults), ...(topology._tag !== "OneNode" && onLoopback(port, node)) }
        const given = new Map([...line.given, ...Object.entries(own)])
        const options = [...given].map(([key, value]) => flagName(key) + (allFlags[key]?.takes ? `=${value}` : ""))
        return ["run", `--run-dir=${runDir}`, ...[...options, "--", ...line.rest].map((word) => fillIn(word, out))]
      }
    }
  })
