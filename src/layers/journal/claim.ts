import { randomBytes } from "node:crypto"
import { mkdirSync, rmSync, utimesSync } from "node:fs"
import { hostname } from "node:os"
import { join } from "node:path"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import type * as Scope from "effect/Scope"
import type { RunFolderError } from "../../errors/runFolder.js"
import { orNothing, replaceFile } from "../platform/files.js"
import { type Agent, digest, listAgents, liveAgents, ownClaim, touchMillis } from "./agents.js"
import { refusal } from "./runFolder.js"

const freeName = (host: string, others: ReadonlyArray<Agent>) => {
  const base = host.replace(/^\.|[^\w.-]/g, "_") || "node"
  for (let n = 1; ; n++) {
    const name = n === 1 ? base : `${base}+${n}`
    if (!others.some((other) => other.node === name)) return name
  }
}

/** This agent's claim on a run folder. */
interface HeldClaim {
  /** The name of this agent's file in `events/`. */
  readonly node: string
  /** The other live agents in the folder. */
  readonly others: Effect.Effect<ReadonlyArray<Agent>>
  /** Gives the folder up before the scope closes. */
  readonly release: Effect.Effect<void>
}

/**
 * Claims the folder, unless another job is alive in it. Each agent writes its own claim and then looks at the others',
 * so of two that start together at least one sees the other and withdraws. That needs no lock from the file system.
 * `tolerate` runs a write, and decides which of its errors to pass over.
 */
export const claimFolder = Effect.fnUntraced(function* (
  directory: string,
  jobName: string | undefined,
  tolerate: (write: () => void) => Effect.Effect<void, RunFolderError>
): Effect.fn.Return<HeldClaim, RunFolderError, Scope.Scope> {
  const job = jobName === undefined ? null : digest(jobName)
  const folder = join(directory, "agents")
  const file = join(folder, `${randomBytes(6).toString("hex")}.json`)
  const others = Effect.map(liveAgents(directory), (agents) => agents.filter((agent) => agent.file !== file))
  const isOfAnotherJob = (agent: Agent) => job === null || agent.job !== job
  const release = Effect.sync(() => void orNothing(() => rmSync(file, { force: true })))
  yield* Effect.addFinalizer(() => release)

  const firstSeen = new Map<string, number>()
  for (;;) {
    const before = yield* others
    const foreign = before.filter(isOfAnotherJob)
    // Another job's agent may be about to withdraw, or have just died on another machine. So it counts only once it has
    // been seen twice, and, on another machine, has touched its claim in between.
    const running = foreign.find(
      ({ file, local, touchedAt }) => firstSeen.has(file) && (local || firstSeen.get(file) !== touchedAt)
    )
    if (running !== undefined) {
      const who = `process ${running.pid} on ${running.host}`
      return yield* refusal(
        directory,
        `another job is running in this folder (${who}). Stop it, or use another folder.`
      )
    }
    firstSeen.clear()
    for (const agent of foreign) firstSeen.set(agent.file, agent.touchedAt)
    if (foreign.length === 0) {
      const node = freeName(hostname(), before)
      yield* tolerate(() => {
        mkdirSync(folder, { recursive: true })
        replaceFile(file, `${JSON.stringify(ownClaim(node, job))}\n`)
      })
      const after = yield* listAgents(directory)
      if (
        !after.some((other) => other.alive && other.file !== file && (isOfAnotherJob(other) || other.node === node))
      ) {
        for (const gone of after) if (gone.local && !gone.alive) orNothing(() => rmSync(gone.file))
        const touch = Effect.map(Clock.currentTimeMillis, (now) =>
          orNothing(() => utimesSync(file, now / 1000, now / 1000))
        )
        yield* touch.pipe(Effect.delay(touchMillis), Effect.forever, Effect.interruptible, Effect.forkScoped)
        return { node, others: Effect.orElseSucceed(others, () => []), release }
      }
      yield* release
    }
    yield* Effect.interruptible(Effect.sleep(yield* Random.nextRange(50, 250)))
  }
})
