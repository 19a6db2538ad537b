import { constants } from "node:os"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import type { Family } from "./family.js"
import type { HostedProcess } from "./launcher.js"
import { type ProcessInfo, signal, withDescendants } from "./procfs.js"

/** How long to wait after SIGKILL. Freeing much memory takes seconds; a process stuck in a driver takes for ever. */
const killTime = Duration.seconds(10)

export interface Teardown {
  readonly signal: NodeJS.Signals
  /** Succeeds when the grace period is over. */
  readonly graceOver: Effect.Effect<void>
  readonly ranks: ReadonlyArray<HostedProcess>
  /** The ranks that are exiting by themselves. They are signalled only once `patience` has succeeded. */
  readonly leaving: ReadonlyArray<HostedProcess>
  readonly patience?: Effect.Effect<void>
  /** Processes that SIGTERM would end at once, had Regroup not caught it there. */
  readonly trapping?: ReadonlySet<number>
}

/** Signals each process once: through its group where the leader is among them, as that also reaches a new fork. */
const signalAll = (members: ReadonlyArray<ProcessInfo>, name: NodeJS.Signals) => {
  const pids = new Set(members.map(({ pid }) => pid))
  for (const { group, pid } of members) {
    if (group === pid) signal(-pid, name)
    else if (!pids.has(group)) signal(pid, name)
  }
}

/** Signal, SIGCONT, one grace period, SIGKILL, a bounded wait. It gives the processes that outlived all that. */
export const tearDown = Effect.fn("WorkerGroup.tearDown")(function* (family: Family, plan: Teardown) {
  const look = family.census()
  const ranks = new Set(plan.ranks.map(({ pid }) => pid))
  const ranksExit = Effect.forEach(plan.ranks, ({ exit }) => exit, { discard: true })
  const asked = new Set<number>()

  const ask = (members: ReadonlyArray<ProcessInfo>) => {
    signalAll(members, plan.signal)
    for (const { ignored, pid } of members) {
      asked.add(pid)
      if (plan.signal === "SIGTERM" && plan.trapping?.has(pid)) signal(pid, "SIGKILL")
      // A shell's background jobs ignore SIGINT and SIGQUIT, and would sit out the whole grace period.
      if (!ranks.has(pid) && (ignored >> (constants.signals[plan.signal] - 1)) & 1) signal(pid, "SIGTERM")
    }
    signalAll(members, "SIGCONT")
  }

  // Only a parent hears of an exit, so the end of the ranks' descendants has to be looked for.
  const untilNone = Effect.fnUntraced(function* (each: (members: ReadonlyArray<ProcessInfo>) => void) {
    for (let pause = 1, members = look(); members.length > 0; pause = Math.min(100, pause * 1.5), members = look()) {
      each(members)
      yield* Effect.sleep(pause)
    }
  })

  // What a living process starts in order to clean up is left in peace; what an exited one left behind is not.
  const askOrphans = (members: ReadonlyArray<ProcessInfo>) => {
    const pids = new Set(members.map(({ pid }) => pid))
    const strays = new Set(members.filter(({ parent, pid }) => !asked.has(pid) && !pids.has(parent)))
    for (const { pid } of strays) for (const member of members) if (member.parent === pid) strays.add(member)
    ask([...strays].filter(({ pid }) => !asked.has(pid)))
  }

  // The ranks go first, so that the search of the whole machine takes place while they are ending.
  const leaving = new Set(plan.leaving.map(({ pid }) => pid))
  const near = look(withDescendants(ranks))
  ask(near.filter(({ session }) => !leaving.has(session)))
  const far = look()
  if (near.length === 0 && far.length === 0) return far
  ask(far.filter(({ group, pid, session }) => !asked.has(pid) && !asked.has(group) && !leaving.has(session)))

  const politely = Effect.gen(function* () {
    if (leaving.size > 0) {
      yield* Effect.raceFirst(
        Effect.forEach(plan.leaving, ({ exit }) => exit),
        plan.patience ?? Effect.void
      )
      ask(look().filter(({ session }) => leaving.has(session)))
    }
    yield* ranksExit
    yield* untilNone(askOrphans)
    return true
  })
  if (yield* Effect.raceFirst(politely, Effect.as(plan.graceOver, false))) return []

  const killed = untilNone((members) => signalAll(members, "SIGKILL"))
  yield* Effect.timeoutOption(Effect.andThen(killed, ranksExit), killTime)
  return look()
})

/** It has a fiber of its own, since timeouts do not work in a finalizer, which cannot be interrupted. */
export const killAll = (family: Family): Effect.Effect<void> =>
  tearDown(family, { signal: "SIGKILL", graceOver: Effect.void, ranks: [], leaving: [] }).pipe(
    Effect.interruptible,
    Effect.forkDaemon,
    Effect.flatMap(Fiber.join),
    Effect.asVoid
  )

export const describeSurvivors = (survivors: ReadonlyArray<ProcessInfo>): string => {
  const names = survivors.map(({ name, pid, state }) => `${pid} (${name}, state ${state})`).join(", ")
  return `still alive ${Duration.format(killTime)} after SIGKILL, and left behind: ${names}. Such a process is usually stuck in a driver or on a file system, or belongs to another user.`
}
