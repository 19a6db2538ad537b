import { randomBytes } from "node:crypto"
import { mkdtempSync, realpathSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import type * as Scope from "effect/Scope"
import type { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import {
  allPids,
  type ProcessInfo,
  processInfo,
  startedWith,
  withDescendants,
  writesInto
} from "../../platform/procfs.js"
import { signal } from "../../platform/signals.js"
import type { Environment, HostedProcess } from "../spec/launcher.js"
import { startupFailure } from "../spec/startupFailure.js"
import { makeReaper } from "./reaper.js"
import { makeSharedMemory } from "./sharedMemory.js"
import { type JobProcesses, killAll } from "./teardown.js"

/**
 * The processes of one job: those in a session that it started, those that carry its marker (which `setsid` does not
 * shed), those that write to its pipes, and the descendants of any.
 */
export interface Tracker extends JobProcesses {
  /** A private folder that goes when they do. */
  readonly folder: string
  /** Each job's variable has its own name, so that a job started by a job belongs to both. */
  readonly marker: Environment
  /** Takes in a session leader. */
  readonly adopt: (leader: Pick<HostedProcess, "pid" | "exit">) => void
  /** Keeps a session out of teardown, until the function returned is called. */
  readonly spare: (session: number) => () => void
}

const self = processInfo(process.pid)

/** Without /proc, a group that answers stands for all its members. */
const standIn = (pid: number): ProcessInfo => {
  const unknown = { parent: 0, startedAt: 0, ignored: 0, caught: 0, cpu: 0 }
  return { pid, name: "a process group", state: "S", group: pid, session: pid, ...unknown }
}

/** A socket's path holds about 100 bytes, and the folder's name and the socket's own need some. */
const longestTemporaryPath = 64

export const privateFolder = Effect.acquireRelease(
  Effect.firstSuccessOf(
    [tmpdir, () => "/tmp", () => "/dev/shm"].map((parent) =>
      Effect.try(() => realpathSync(parent())).pipe(
        Effect.filterOrFail((path) => Buffer.byteLength(path) <= longestTemporaryPath),
        Effect.andThen((path) => Effect.try(() => mkdtempSync(join(path, "regroup-"))))
      )
    )
  ).pipe(Effect.mapError(() => startupFailure("no temporary folder is writable: set TMPDIR to one that is"))),
  (folder) => Effect.ignore(Effect.try(() => rmSync(folder, { recursive: true, force: true })))
)

/** Closing the scope kills the processes that are left, and so does the death of this one. */
export const makeTracker: Effect.Effect<Tracker, WorkerGroupStartupFailedError, Scope.Scope> = Effect.gen(function* () {
  const folder = yield* privateFolder
  const name = `REGROUP_JOB_${randomBytes(8).toString("hex").toUpperCase()}`
  const variable = `${name}=1`
  const reaper = yield* makeReaper(variable, folder)
  const fork = yield* FiberSet.makeRuntime()
  const sessions = new Set<number>()
  const spared = new Set<number>()
  const sharedMemory = yield* makeSharedMemory({
    has: (pid) => startedWith(pid, variable),
    list: () => withDescendants(sessions)
  })

  // Once a group is empty its number may go to a stranger, so it must be forgotten.
  const forgetWhenEmpty = Effect.fnUntraced(function* ({ exit, pid }: Pick<HostedProcess, "pid" | "exit">) {
    yield* exit
    while (signal(-pid, 0)) yield* Effect.sleep("1 second")
    sessions.delete(pid)
    spared.delete(pid)
    reaper.remove(pid)
  })

  const census = () => {
    const strangers = new Set<number>()
    const known = new Map<number, number>()
    const belongs = ({ pid, session, startedAt }: ProcessInfo) =>
      sessions.has(session) ||
      sessions.has(pid) ||
      known.get(pid) === startedAt ||
      startedWith(pid, variable) ||
      writesInto(pid, folder)

    const look = (since: number, pids: Iterable<number>) => {
      const members: Array<ProcessInfo> = []
      const others = new Map<number, Array<ProcessInfo>>()
      for (const pid of pids) {
        const info = strangers.has(pid) ? undefined : processInfo(pid)
        if (info === undefined) continue
        if (info.startedAt < since) strangers.add(pid)
        else if (belongs(info)) members.push(info)
        else others.set(info.parent, [...(others.get(info.parent) ?? []), info])
      }
      for (const member of members) {
        known.set(member.pid, member.startedAt)
        members.push(...(others.get(member.pid) ?? []))
      }
      // A rank just forked is still in its template's session.
      return members.filter(({ pid, session }) => !spared.has(sessions.has(pid) ? pid : session))
    }

    return (among?: Iterable<number>) => {
      if (self === undefined) return [...sessions].filter((pid) => !spared.has(pid) && signal(-pid, 0)).map(standIn)
      if (among !== undefined) return look(self.startedAt, among)
      const listed = new Set(allPids())
      const members = look(self.startedAt, listed)
      // A daemon may have forked and exited between the listing and the look.
      return members.length > 0
        ? members
        : look(
            self.startedAt,
            allPids().filter((pid) => !listed.has(pid))
          )
    }
  }

  const tracker: Tracker = {
    folder,
    marker: { [name]: "1" },
    sharedMemory,
    adopt: (leader) => {
      if (sessions.has(leader.pid)) return
      sessions.add(leader.pid)
      reaper.add(leader.pid)
      fork(Effect.interruptible(forgetWhenEmpty(leader)))
    },
    spare: (session) => {
      spared.add(session)
      return () => void spared.delete(session)
    },
    census
  }
  yield* Effect.addFinalizer(() => {
    spared.clear()
    return killAll(tracker)
  })
  return tracker
})
