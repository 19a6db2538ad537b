import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import { type ProcessInfo, readKernelFile, withDescendants } from "../../platform/procfs.js"
import { hasSignal, signal } from "../../platform/signals.js"
import type { HostedProcess } from "../spec/launcher.js"
import { cleanerCommand, type SharedMemory } from "./sharedMemory.js"

/** How long to wait after SIGKILL. Freeing much memory takes seconds; a process stuck in a driver takes for ever. */
const killTime = Duration.seconds(10)

/** `torch_shm_manager` frees its files 2 s after its last client has gone. */
const cleaningTime = Duration.seconds(3)

type Look = (among?: Iterable<number>) => ReadonlyArray<ProcessInfo>

/** What a teardown ends and frees. */
export interface JobProcesses {
  /**
   * Begins a series of looks at who is alive and not spared: among the pids given, else on the whole machine. Later
   * looks cost little, as they skip known strangers.
   */
  readonly census: () => Look
  readonly sharedMemory: SharedMemory
}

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
  /** Runs beside the grace period, and is told when `leaving` have had their time. */
  readonly killIdlers?: ((leavingDone: Effect.Effect<void>) => Effect.Effect<void>) | undefined
}

/** Signals each process once: through its group where the leader is among them, as that also reaches a new fork. */
const signalAll = (members: ReadonlyArray<ProcessInfo>, name: NodeJS.Signals) => {
  const pids = new Set(members.map(({ pid }) => pid))
  for (const { group, pid } of members) {
    if (group === pid) signal(-pid, name)
    else if (!pids.has(group)) signal(pid, name)
  }
}

const isLoader = ({ name }: ProcessInfo) => name === "pt_data_worker"

/** A DataLoader's workers have nothing to finish. They live on only beside a process that may still want a batch. */
const killIdleLoaders = (members: ReadonlyArray<ProcessInfo>, livesOn: (member: ProcessInfo) => boolean) => {
  const needed = new Set(members.filter((one) => !isLoader(one) && livesOn(one)).map(({ session }) => session))
  for (const loader of members.filter(isLoader)) if (!needed.has(loader.session)) signal(loader.pid, "SIGKILL")
}

/** Looks until there is nobody. Only a parent hears of an exit, so the end of the ranks' descendants has to be looked for. */
const untilNone = Effect.fnUntraced(function* (look: Look, each: (members: ReadonlyArray<ProcessInfo>) => void) {
  for (let pause = 1, members = look(); members.length > 0; pause = Math.min(100, pause * 1.2), members = look()) {
    each(members)
    yield* Effect.sleep(pause)
  }
})

/** Signal, SIGCONT, one grace period, SIGKILL, a bounded wait. It gives the processes that outlived all that. */
const endProcesses = Effect.fnUntraced(function* (look: Look, plan: Teardown) {
  const ranks = new Set(plan.ranks.map(({ pid }) => pid))
  const leaving = new Set(plan.leaving.map(({ pid }) => pid))
  const ranksExit = Effect.forEach(plan.ranks, ({ exit }) => exit, { discard: true })
  const asked = new Set<number>()
  const trapped = (pid: number) => plan.signal === "SIGTERM" && plan.trapping?.has(pid)
  const livesOn = ({ caught, ignored, pid }: ProcessInfo) =>
    !asked.has(pid) || (hasSignal(caught | ignored, plan.signal) && !trapped(pid))

  const ask = (members: ReadonlyArray<ProcessInfo>) => {
    signalAll(members, plan.signal)
    for (const { ignored, pid } of members) {
      asked.add(pid)
      if (trapped(pid)) signal(pid, "SIGKILL")
      // A shell's background jobs ignore SIGINT and SIGQUIT, and would sit out the whole grace period.
      if (!ranks.has(pid) && hasSignal(ignored, plan.signal)) signal(pid, "SIGTERM")
    }
    signalAll(members, "SIGCONT")
  }

  // What a living process starts in order to clean up is left in peace; what an exited one left behind is not.
  const askOrphans = (members: ReadonlyArray<ProcessInfo>) => {
    const pids = new Set(members.map(({ pid }) => pid))
    const strays = new Set(members.filter(({ parent, pid }) => !asked.has(pid) && !pids.has(parent)))
    for (const { pid } of strays) for (const member of members) if (member.parent === pid) strays.add(member)
    ask([...strays].filter(({ pid }) => !asked.has(pid)))
    killIdleLoaders(members, livesOn)
  }

  // The ranks go first, so that the search of the whole machine takes place while they are ending.
  const near = look(withDescendants(ranks))
  ask(near.filter(({ session }) => !leaving.has(session)))
  const far = look()
  if (near.length === 0 && far.length === 0) return far
  ask(far.filter(({ group, pid, session }) => !asked.has(pid) && !asked.has(group) && !leaving.has(session)))
  killIdleLoaders(far, livesOn)

  const leavingDone = yield* Effect.makeLatch()
  // A rank's loaders hold its sockets open, and so keep its peers blocked.
  const freeLoaders = ({ exit, pid }: HostedProcess) =>
    Effect.map(exit, () => {
      const loaders = far.filter((one) => one.session === pid && isLoader(one))
      if (loaders.length > 0) killIdleLoaders(look(far.map((one) => one.pid)), livesOn)
    })
  const politely = Effect.gen(function* () {
    yield* Effect.fork(plan.killIdlers?.(leavingDone.await) ?? Effect.void)
    yield* Effect.forkAll(plan.ranks.map(freeLoaders), { discard: true })
    if (leaving.size > 0) {
      yield* Effect.raceFirst(
        Effect.forEach(plan.leaving, ({ exit }) => exit),
        plan.patience ?? Effect.void
      )
      ask(look().filter(({ session }) => leaving.has(session)))
    }
    yield* leavingDone.open
    yield* ranksExit
    yield* untilNone(look, askOrphans)
    return true
  })
  if (yield* Effect.raceFirst(politely, Effect.as(plan.graceOver, false))) return []

  const killed = untilNone(look, (members) => signalAll(members, "SIGKILL"))
  yield* Effect.timeoutOption(Effect.andThen(killed, ranksExit), killTime)
  return look()
})

const isCleaner = (pid: number) =>
  (readKernelFile(`/proc/${pid}/cmdline`) ?? "").split("\0").some((argument) => cleanerCommand.test(argument))

/** Ends the job's processes, and then frees their shared memory. It gives the processes that could not be ended. */
export const tearDown = Effect.fn("WorkerGroup.tearDown")(function* (
  { census, sharedMemory }: JobProcesses,
  plan: Teardown
) {
  const look = census()
  const seen = new Set(plan.ranks.map(({ pid }) => pid))
  const cleaners = new Set<number>()
  const withoutCleaners: Look = (among) =>
    look(among).filter(({ pid }) => {
      if (!seen.has(pid) && isCleaner(pid)) cleaners.add(pid)
      seen.add(pid)
      return !cleaners.has(pid)
    })

  sharedMemory.claim()
  const survivors = yield* endProcesses(withoutCleaners, plan)
  sharedMemory.free(seen)
  if (cleaners.size === 0) return survivors

  const remaining = () => look(cleaners)
  signalAll(remaining(), "SIGCONT")
  if (!sharedMemory.holdsTensors())
    signalAll(
      remaining().filter(({ name }) => name === "torch_shm_manag"),
      "SIGKILL"
    )
  yield* Effect.timeoutOption(
    untilNone(remaining, () => {}),
    cleaningTime
  )
  signalAll(remaining(), "SIGKILL")
  return survivors
})

/** It has a fiber of its own, since timeouts do not work in a finalizer, which cannot be interrupted. */
export const killAll = (processes: JobProcesses): Effect.Effect<void> =>
  tearDown(processes, { signal: "SIGKILL", graceOver: Effect.void, ranks: [], leaving: [] }).pipe(
    Effect.interruptible,
    Effect.forkDaemon,
    Effect.flatMap(Fiber.join),
    Effect.asVoid
  )

export const describeSurvivors = (survivors: ReadonlyArray<ProcessInfo>): string => {
  const names = survivors.map(({ name, pid, state }) => `${pid} (${name}, state ${state})`).join(", ")
  return `still alive ${Duration.format(killTime)} after SIGKILL, and left behind: ${names}. Such a process is usually stuck in a driver or on a file system, or belongs to another user.`
}
