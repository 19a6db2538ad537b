import { createHash, randomBytes } from "node:crypto"
import { mkdirSync, readlinkSync, rmSync, statSync, utimesSync } from "node:fs"
import { hostname } from "node:os"
import { join } from "node:path"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as Random from "effect/Random"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import type { RunFolderError } from "../../errors/runFolder.js"
import { codeOf, namesIn, orNothing, readText, replaceFile } from "../platform/files.js"
import { readKernelFile } from "../platform/procfs.js"
import { formatVersion, reading, refusal } from "./runFolder.js"

/** What an agent keeps in `agents/` for as long as it uses the folder. */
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
const touchMillis = 3_000
const expiryMillis = 15_000

const digest = (text: string) => createHash("sha256").update(text).digest("hex").slice(0, 16)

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

const freeName = (host: string, others: ReadonlyArray<Agent>) => {
  const base = host.replace(/^\.|[^\w.-]/g, "_") || "node"
  for (let n = 1; ; n++) {
    const name = n === 1 ? base : `${base}+${n}`
    if (!others.some((other) => other.node === name)) return name
  }
}

/** This agent's hold on a run folder. */
export interface Seat {
  readonly node: string
  /** The other live agents in the folder. */
  readonly company: Effect.Effect<ReadonlyArray<Agent>>
  /** Gives the folder up before the scope closes. */
  readonly leave: Effect.Effect<void>
}

/**
 * Claims the folder, unless another job is alive in it. Each agent writes its own claim and then looks at the others',
 * so of two that start together at least one sees the other and steps back. That needs no lock from the file system.
 */
export const takeSeat = Effect.fnUntraced(function* (
  directory: string,
  jobName: string | undefined,
  tolerate: (write: () => void) => Effect.Effect<void, RunFolderError>
): Effect.fn.Return<Seat, RunFolderError, Scope.Scope> {
  const host = hostname()
  const job = jobName === undefined ? null : digest(jobName)
  const folder = join(directory, "agents")
  const file = join(folder, `${randomBytes(6).toString("hex")}.json`)
  const others = Effect.map(liveAgents(directory), (agents) => agents.filter((agent) => agent.file !== file))
  const isRival = (agent: Agent) => job === null || agent.job !== job
  const leave = Effect.sync(() => void orNothing(() => rmSync(file, { force: true })))
  yield* Effect.addFinalizer(() => leave)

  const firstSeen = new Map<string, number>()
  for (;;) {
    const before = yield* others
    const rivals = before.filter(isRival)
    // A rival that is only passing through, or that died on another machine a moment ago, is waited out.
    const settled = rivals.find(
      ({ file, local, touchedAt }) => firstSeen.has(file) && (local || firstSeen.get(file) !== touchedAt)
    )
    if (settled !== undefined) {
      const who = `process ${settled.pid} on ${settled.host}`
      return yield* refusal(
        directory,
        `another job is running in this folder (${who}). Stop it, or use another folder.`
      )
    }
    firstSeen.clear()
    for (const rival of rivals) firstSeen.set(rival.file, rival.touchedAt)
    if (rivals.length === 0) {
      const node = freeName(host, before)
      const started = startOf(process.pid) ?? ""
      const claim: Claim = { version: formatVersion, node, host, pid: process.pid, pidSpace: pidSpace(), started, job }
      yield* tolerate(() => {
        mkdirSync(folder, { recursive: true })
        replaceFile(file, `${JSON.stringify(claim)}\n`)
      })
      const after = yield* listAgents(directory)
      if (!after.some((other) => other.alive && other.file !== file && (isRival(other) || other.node === node))) {
        for (const gone of after) if (gone.local && !gone.alive) orNothing(() => rmSync(gone.file))
        const touch = Effect.map(Clock.currentTimeMillis, (now) =>
          orNothing(() => utimesSync(file, now / 1000, now / 1000))
        )
        yield* touch.pipe(Effect.delay(touchMillis), Effect.forever, Effect.interruptible, Effect.forkScoped)
        return { node, company: Effect.orElseSucceed(others, () => []), leave }
      }
      yield* leave
    }
    yield* Effect.interruptible(Effect.sleep(yield* Random.nextRange(50, 250)))
  }
})
