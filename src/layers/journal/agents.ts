import { createHash } from "node:crypto"
import { readlinkSync, statSync } from "node:fs"
import { hostname } from "node:os"
import { join } from "node:path"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import type { RunFolderError } from "../../errors/runFolder.js"
import { codeOf, namesIn, orNothing, readText } from "../platform/files.js"
import { readKernelFile } from "../platform/procfs.js"
import { formatVersion, reading } from "./runFolder.js"

/** An agent is the supervisor of one node. This is what it keeps in `agents/` for as long as it uses the folder. */
const Claim = Schema.Struct({
  version: Schema.Int,
  /** The name of its file in `events/`. */
  node: Schema.String,
  host: Schema.String,
  pid: Schema.Int.pipe(Schema.positive()),
  /** Where `pid` has its meaning: one boot of one kernel, and one namespace. */
  pidSpace: Schema.String,
  /** The kernel's start time of the process, which tells it from a later one with its id. */
  started: Schema.String,
  /** The same for all nodes of one job. Null for a job on one node. */
  job: Schema.NullOr(Schema.String)
})
type Claim = typeof Claim.Type

export interface Agent extends Claim {
  readonly file: string
  /** Whether `pid` names it on this machine too. */
  readonly local: boolean
  readonly touchedAt: number
  readonly alive: boolean
}

/** An agent on another machine counts as alive while it keeps touching its claim. */
export const touchMillis = 3_000
const expiryMillis = 15_000

export const digest = (text: string) => createHash("sha256").update(text).digest("hex").slice(0, 16)

const pidSpace = () =>
  digest(orNothing(() => readText("/proc/sys/kernel/random/boot_id") + readlinkSync("/proc/self/ns/pid")) ?? hostname())

/** The start time of a running process. It is empty where there is no `/proc`, and undefined if the process is gone. */
const startOf = (pid: number): string | undefined => {
  const stat = readKernelFile(`/proc/${pid}/stat`)
  if (stat === undefined) {
    const probe = Either.try(() => process.kill(pid, 0))
    return Either.isRight(probe) || codeOf(probe.left) === "EPERM" ? "" : undefined
  }
  const fields = stat.slice(stat.lastIndexOf(")") + 2).split(" ")
  return fields[0] === "Z" || fields[0] === "X" ? undefined : fields[19]
}

/** The claim of this process, whose journal file is named `node`. */
export const ownClaim = (node: string, job: string | null): Claim => ({
  version: formatVersion,
  node,
  host: hostname(),
  pid: process.pid,
  pidSpace: pidSpace(),
  started: startOf(process.pid) ?? "",
  job
})

const decodeClaim = Schema.decodeUnknownOption(Schema.parseJson(Claim))

/** Every agent that has a claim on the folder. One that was killed leaves its claim behind. */
export const listAgents = (directory: string): Effect.Effect<ReadonlyArray<Agent>, RunFolderError> =>
  Effect.flatMap(Clock.currentTimeMillis, (now) => {
    const folder = join(directory, "agents")
    const here = pidSpace()
    const read = (file: string): Array<Agent> => {
      const claim = Option.getOrUndefined(decodeClaim(orNothing(() => readText(file))))
      const touchedAt = orNothing(() => statSync(file).mtimeMs)
      if (claim === undefined || touchedAt === undefined) return []
      const local = claim.pidSpace === here
      const started = local ? startOf(claim.pid) : undefined
      const alive = local ? started === "" || started === claim.started : now - touchedAt < expiryMillis
      return [{ ...claim, file, local, touchedAt, alive }]
    }
    return reading(folder, () =>
      namesIn(folder).flatMap((name) => (name.endsWith(".json") ? read(join(folder, name)) : []))
    )
  })

export const liveAgents = (directory: string): Effect.Effect<ReadonlyArray<Agent>, RunFolderError> =>
  Effect.map(listAgents(directory), (agents) => agents.filter((agent) => agent.alive))
