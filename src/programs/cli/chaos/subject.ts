import { type ChildProcess, spawn } from "node:child_process"
import { randomUUID } from "node:crypto"
import { closeSync, mkdirSync, openSync, rmSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { range } from "effect/Array"
import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"
import { openJournal, type StoredEntry } from "../../../layers/journal/read.js"
import { stallPreload } from "../../../layers/platform/assets.js"
import { type ProcessInfo, withDescendants } from "../../../layers/platform/procfs.js"
import { signal } from "../../../layers/platform/signals.js"
import { freePort } from "../../../layers/rendezvous/network/freePort.js"
import { killAll } from "../../../layers/worker-group/cleanup/teardown.js"
import { makeTracker } from "../../../layers/worker-group/cleanup/tracker.js"
import type { Outcome } from "../../../services/Attempt.js"
import { CommandFailed } from "../exit.js"
import { statusOf } from "../signals.js"
import type { JobCommand } from "./command.js"
import type { Fault } from "./faults.js"

/** What the journal has said of an attempt so far. Times are milliseconds since the epoch. */
export interface SeenAttempt {
  readonly number: number
  readonly pids: Map<number, number>
  readonly worldSize: number
  readonly startedAt: number
  readyAt?: number
  decided?: { readonly at: number; readonly outcome: Outcome }
}

const pollMillis = 20
const tags = ["AttemptStarted", "RankStarted", "AttemptReady", "AttemptDecided"] as const

export const cannot = (error: unknown): CommandFailed =>
  new CommandFailed({ status: 1, message: `chaos cannot go on: ${error instanceof Error ? error.message : error}` })

/**
 * One job of the user's, through all the supervisors that it takes. It is known only by its journal, its exit status
 * and its processes. Closing the scope ends it.
 */
export const startSubject = Effect.fnUntraced(function* (
  command: JobCommand,
  folder: string,
  faults: ReadonlyArray<Fault>
) {
  const [runDir, out, log] = [join(folder, "run"), join(folder, "out"), join(folder, "console.log")]
  yield* Effect.try({ try: () => mkdirSync(out, { recursive: true }), catch: cannot })
  const tracker = yield* Effect.mapError(makeTracker, cannot)
  const unread = yield* openJournal(runDir, { tags })
  const attempts: Array<SeenAttempt> = []

  const take = (entry: StoredEntry) => {
    if (!("attempt" in entry)) return
    // Every node records the attempt. The first to do so counts.
    const attempt = attempts.findLast(({ number }) => number === entry.attempt)
    if (attempt === undefined) {
      if (entry._tag !== "AttemptStarted") return
      attempts.push({ number: entry.attempt, worldSize: entry.worldSize, pids: new Map(), startedAt: entry.at })
      attempts.sort((a, b) => a.number - b.number)
    } else if (entry._tag === "RankStarted" && entry.pid !== undefined) attempt.pids.set(entry.rank, entry.pid)
    else if (entry._tag === "AttemptReady") attempt.readyAt = entry.at
    else if (entry._tag === "AttemptDecided") attempt.decided ??= { at: entry.at, outcome: entry.verdict.outcome }
  }
  const refresh = Stream.runForEach(unread, (entry) => Effect.sync(() => take(entry))).pipe(Effect.mapError(cannot))

  const placed = { runDir, out, disturbed: faults.length > 0, port: yield* Effect.mapError(freePort, cannot) }
  const stalls = faults.some(({ kind }) => kind === "disk")
  const preload = stalls ? ["--require", yield* Effect.mapError(stallPreload(), cannot)] : []
  const env = { ...process.env, ...tracker.marker, REGROUP_TOKEN: randomUUID() }
  const supervisors: Array<ChildProcess> = []
  const launch = (node: number) =>
    Effect.try({
      try: () => {
        const output = openSync(log, "a")
        const args = [...process.execArgv, ...preload, ...process.argv.slice(1, 2), ...command.args(placed, node)]
        // In its own session, so that Ctrl-C reaches it only through us.
        const child = spawn(process.execPath, args, { env, detached: true, stdio: ["ignore", output, output] })
        closeSync(output)
        supervisors[node] = child.on("error", () => {})
      },
      catch: cannot
    })
  const launchAll = Effect.forEach(range(0, command.nodes - 1), launch, { discard: true })
  const signalAll = (name: NodeJS.Signals) => supervisors.filter((child) => child.kill(name)).length > 0

  /** Once all supervisors have exited, their status as a shell would give it. A failure counts before a signal. */
  const status = () => {
    const all = supervisors.flatMap(({ exitCode, signalCode }) => exitCode ?? (signalCode ? statusOf(signalCode) : []))
    if (all.length < supervisors.length) return undefined
    return all.some(Boolean) ? Math.min(...all.filter(Boolean)) : 0
  }

  /** Reads the journal until `look` finds something, the supervisor is gone, or the time is up. */
  const until = Effect.fnUntraced(function* <A>(limit: Duration.DurationInput, look: (now: number) => A | undefined) {
    const deadline = (yield* Clock.currentTimeMillis) + Duration.toMillis(limit)
    for (;;) {
      const gone = status() !== undefined
      yield* refresh
      const now = yield* Clock.currentTimeMillis
      const found = look(now)
      if (found !== undefined || gone || now >= deadline) return found
      yield* Effect.sleep(Math.min(pollMillis, deadline - now))
    }
  })

  /** The supervisor's status, unless it outlasts the limit. The journal is then read to its end. */
  const exit = (limit: Duration.DurationInput) =>
    Effect.map(
      until(limit, () => undefined),
      status
    )

  /** The processes among these, or among all of the job's, that are still there after `patience`. */
  const survivors = Effect.fnUntraced(function* (patience: Duration.DurationInput, among?: ReadonlyArray<ProcessInfo>) {
    const deadline = (yield* Clock.currentTimeMillis) + Duration.toMillis(patience)
    const look = tracker.census()
    const counts = (one: ProcessInfo) =>
      among?.some(({ pid, startedAt }) => pid === one.pid && startedAt === one.startedAt) ?? true
    for (;;) {
      const left = look().filter(counts)
      if (left.length === 0 || (yield* Clock.currentTimeMillis) >= deadline) return left
      yield* Effect.sleep(pollMillis)
    }
  })

  // Asked first, the supervisor leaves a finished run folder, and nothing in the temporary one.
  yield* Effect.addFinalizer(() => (signalAll("SIGTERM") ? Effect.ignore(exit("10 seconds")) : Effect.void))
  yield* launchAll

  const stalled = join(folder, "stalled")

  return {
    runDir,
    out,
    log,
    attempts,
    status,
    until,
    exit,
    survivors,
    nodes: command.nodes,
    signalSupervisors: signalAll,
    killNode: (node: number) => supervisors[node]?.kill("SIGKILL") === true,
    startNode: launch,
    /** See stall.ts. */
    stallFor: (duration: Duration.Duration) =>
      Effect.acquireUseRelease(
        Effect.try({ try: () => writeFileSync(stalled, ""), catch: cannot }),
        () => Effect.sleep(duration),
        () => Effect.sync(() => rmSync(stalled, { force: true }))
      ),
    /** The living processes of an attempt's ranks, with their descendants. */
    processesOf: ({ pids }: SeenAttempt) => tracker.census()(withDescendants(pids.values())),
    /** A number from the journal is signalled only while it is a process of this job. */
    signalRank: (pid: number, name: NodeJS.Signals) => tracker.census()([pid]).length > 0 && signal(-pid, name),
    /** Kills all that is left of the job, so that one leak is not counted again and again. */
    clear: Effect.uninterruptible(killAll(tracker)),
    /** Starts new supervisors in the same run folder. */
    resume: launchAll
  }
})

export type Subject = Effect.Effect.Success<ReturnType<typeof startSubject>>
