/**
 * How supervisors tell one another that they use a folder. Each keeps a small file there, which needs no lock from the
 * file system.
 */
import { createHash, randomBytes } from "node:crypto"
import { readlinkSync } from "node:fs"
import { hostname } from "node:os"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as Random from "effect/Random"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import { codeOf, orNothing, readText } from "./files.js"
import { readKernelFile } from "./procfs.js"

const Claim = Schema.Struct({
  version: Schema.Int,
  /** A name that no other live agent in the folder has. */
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
export type Claim = typeof Claim.Type

export interface ClaimFile {
  readonly file: string
  readonly text: string
  readonly touchedAt: number
}

/** The supervisor of one node, as its claim shows it. */
export interface Agent extends Claim, Omit<ClaimFile, "text"> {
  /** Whether `pid` names it on this machine too. */
  readonly local: boolean
  readonly alive: boolean
}

/** Where one folder's claims are kept. */
export interface ClaimFiles<E> {
  readonly pathOf: (token: string) => string
  readonly list: Effect.Effect<ReadonlyArray<ClaimFile>, E>
  readonly write: (file: string, claim: Claim) => Effect.Effect<void, E>
  readonly touch: (file: string, claim: Claim) => Effect.Effect<void>
  /** Says whether it succeeded. It must not wait long. */
  readonly remove: (file: string) => Effect.Effect<boolean>
}

/** An agent on another machine counts as alive while it keeps touching its claim. */
const touchMillis = 3_000
const expiryMillis = 15_000

/** Claims that this process has given up, and has not been able to remove. */
const released = new Set<string>()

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

/** Every agent that has a claim. One that was killed leaves its claim behind. */
export const agentsOf = (files: ReadonlyArray<ClaimFile>): Effect.Effect<ReadonlyArray<Agent>> =>
  Effect.map(Clock.currentTimeMillis, (now) => {
    const here = files.length > 0 ? pidSpace() : undefined
    return files.flatMap(({ file, text, touchedAt }) =>
      Option.toArray(decodeClaim(text)).map((claim) => {
        const local = claim.pidSpace === here
        const started = local ? startOf(claim.pid) : undefined
        const alive = local ? started === "" || started === claim.started : now - touchedAt < expiryMillis
        return { ...claim, file, local, touchedAt, alive: alive && !released.has(file) }
      })
    )
  })

export const describeAgent = ({ host, pid }: Agent): string => `process ${pid} on ${host}`

const freeName = (host: string, others: ReadonlyArray<Agent>) => {
  const base = host.replace(/^\.|[^\w.-]/g, "_") || "node"
  for (let n = 1; ; n++) {
    const name = n === 1 ? base : `${base}+${n}`
    if (!others.some((other) => other.node === name)) return name
  }
}

export interface Claimant<E> {
  readonly file: string
  /** The live agents of other jobs. */
  readonly rivals: Effect.Effect<ReadonlyArray<Agent>, E>
  /** Claims the folder, and gives this agent's name in it; or else the agent of another job that is alive there. */
  readonly claim: Effect.Effect<Either.Either<string, Agent>, E>
  /** Gives the folder up before the scope closes. */
  readonly release: Effect.Effect<void>
}

/**
 * Each agent writes its own claim and then looks at the others', so of two that start together at least one sees the
 * other and withdraws. `jobName` is what the nodes of one job have in common. Nothing is touched until `claim`.
 */
export const makeClaimant = Effect.fnUntraced(function* <E>(
  files: ClaimFiles<E>,
  jobName: string | undefined
): Effect.fn.Return<Claimant<E>, never, Scope.Scope> {
  const job = jobName === undefined ? null : digest(jobName)
  const file = files.pathOf(randomBytes(6).toString("hex"))
  const all = Effect.map(Effect.flatMap(files.list, agentsOf), (agents) => agents.filter((it) => it.file !== file))
  const others = Effect.map(all, (agents) => agents.filter(({ alive }) => alive))
  const isRival = (agent: Agent) => job === null || agent.job !== job
  const holding = yield* Effect.makeLatch()
  // A holder claims again for each attempt, and a touch at that moment would take its draft away.
  const oneAtATime = (yield* Effect.makeSemaphore(1)).withPermits(1)
  let own: Claim | undefined

  const release = Effect.suspend(() => {
    if (own === undefined) return Effect.void
    own = undefined
    holding.unsafeClose()
    released.add(file)
    return Effect.map(files.remove(file), (removed) => void (removed && released.delete(file)))
  })
  yield* Effect.addFinalizer(() => release)
  const touch = oneAtATime(Effect.suspend(() => (own === undefined ? Effect.void : files.touch(file, own))))
  yield* holding
    .whenOpen(Effect.delay(touch, touchMillis))
    .pipe(Effect.forever, Effect.interruptible, Effect.forkScoped)

  const claim = Effect.gen(function* () {
    const firstSeen = new Map<string, number>()
    for (;;) {
      const before = yield* others
      const rivals = before.filter(isRival)
      // Another job's agent may be about to withdraw, or have just died on another machine. So it counts only once it
      // has been seen twice, and, on another machine, has touched its claim in between.
      const running = rivals.find(
        ({ file, local, touchedAt }) => firstSeen.has(file) && (local || firstSeen.get(file) !== touchedAt)
      )
      if (running !== undefined) return Either.left(running)
      firstSeen.clear()
      for (const agent of rivals) firstSeen.set(agent.file, agent.touchedAt)
      if (rivals.length === 0) {
        const [host, { pid }] = [hostname(), process]
        const node = freeName(host, before)
        own = { version: 1, node, host, pid, pidSpace: pidSpace(), started: startOf(pid) ?? "", job }
        released.delete(file)
        yield* oneAtATime(files.write(file, own))
        const after = yield* all
        if (!after.some((other) => other.alive && (isRival(other) || other.node === node))) {
          yield* holding.open
          for (const gone of after) if (gone.local && !gone.alive) yield* files.remove(gone.file)
          return Either.right(node)
        }
        yield* release
      }
      yield* Effect.interruptible(Effect.sleep(yield* Random.nextRange(50, 250)))
    }
  })
  return { file, claim, release, rivals: Effect.map(others, (agents) => agents.filter(isRival)) }
})
