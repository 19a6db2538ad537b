import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import type { Failed } from "../../../services/Attempt.js"
import { processInfo } from "../../platform/procfs.js"
import { hasSignal, signal } from "../../platform/signals.js"
import type { Tracker } from "../cleanup/tracker.js"
import type { Links } from "./control.js"
import type { PythonProcess } from "./pythonProcess.js"
import type { Rank } from "./rank.js"

/* After a failure the grace period is for processes that work. These rules find the Python processes that do not. */

const millis = {
  /** For the answer that comes before the signal. It needs the GIL. */
  firstAnswer: 1000,
  betweenLooks: 50,
  /** A short step may yet end, or a thread look at the flag. A culprit has less, since the others wait for its end. */
  blockedCulprit: 1000,
  blockedCasualty: 1500,
  /** A rank's end breaks the collectives that wait for it, and the handlers of those ranks then run. */
  release: 400,
  /** The same where that rank may be a blocked culprit on another machine. */
  remoteRelease: 1500,
  /** One long computation may yet return, and the handler then runs. */
  computing: 3000,
  /** A small program ends by itself in this time. Freeing the modules of a framework takes seconds. */
  finalizing: 300
}

interface Watched {
  readonly pid: number
  readonly python: PythonProcess
  readonly rank: Rank
  readonly culprit: boolean
}

const ask = (links: Links, { rank }: Rank, python: PythonProcess) =>
  Effect.suspend(() => {
    python.answered.unsafeClose()
    links.send([rank], { _tag: "ActivityRequest" })
    return python.answered.await
  })

/** Succeeds if the rank has raised, and is then held only by threads that nothing will wake, as a full queue's. */
export const untilJoining = Effect.fnUntraced(function* (links: Links, rank: Rank) {
  const python = rank.raised ? rank.pythons.get(rank.leaving ?? 0) : undefined
  if (python === undefined) return yield* Effect.never
  for (
    let held = 0;
    held < millis.release;
    held = python.activity?.state === "joining" ? held + millis.betweenLooks : 0
  )
    yield* Effect.zipRight(Effect.sleep(millis.betweenLooks), ask(links, rank, python))
})

const waitsForRanks = ({ activity, waits }: PythonProcess) =>
  activity?.state === "waiting" || (waits && activity?.state !== "working")

/**
 * Call it before the ranks are signalled. It kills those whose handler is known to be of no use. It gives the
 * effect that kills each other idle process, given the moment at which the culprits have had their time to exit.
 */
export const watchIdlers = Effect.fnUntraced(function* (
  tracker: Tracker,
  ranks: ReadonlyArray<Rank>,
  links: Links,
  { casualties, error }: Failed
) {
  const look = tracker.census()
  const all = ranks.flatMap((rank) =>
    [...rank.pythons]
      .filter(([pid]) => links.pids(rank.rank).includes(pid))
      .map(([pid, python]): Watched => ({ pid, python, rank, culprit: !casualties.includes(rank.rank) }))
  )
  const isLocal = (number: number) => ranks.some(({ rank }) => rank === number)
  const release = [...error.ranks, ...casualties].every(isLocal) ? millis.release : millis.remoteRelease
  // A worker may name any process in its `Hello`.
  const kill = ({ pid }: Watched) => Effect.sync(() => void (look([pid]).length > 0 && signal(pid, "SIGKILL")))

  /** How long the process may stay as it is, or nothing if it works. */
  const patienceFor = ({ culprit, pid, python }: Watched, seenBeforeSignal: boolean) => {
    const blocked = culprit ? millis.blockedCulprit : millis.blockedCasualty
    if (waitsForRanks(python)) return python.activity?.moved ? blocked : millis.release
    const state = python.activity?.state
    if (state === "loading" || state === "joining") return blocked
    if (state !== undefined && (state !== "unmoved" || !seenBeforeSignal)) return undefined
    return /[RD]/.test(processInfo(pid)?.state ?? "") ? millis.computing : blocked
  }

  /** Whether another rank's end may yet release this one. To wait for that is free, as the restart waits for it too. */
  const mayBeReleased = (one: Watched) =>
    ranks.some((other) => {
      const pythons = all.filter(({ pid, rank }) => rank === other && processInfo(pid) !== undefined)
      if (one.culprit || other === one.rank || (pythons.length === 0 && !processInfo(other.process.pid))) return false
      if (!casualties.includes(other.rank)) return true
      return waitsForRanks(one.python) && !pythons.some(({ python }) => waitsForRanks(python))
    })

  /** A process that has answered once and then falls silent is busy with the GIL, as when it pickles its state. */
  const untilBlocked = Effect.fnUntraced(function* (one: Watched, seenBeforeSignal: boolean) {
    let since = yield* Clock.currentTimeMillis
    for (let releasedBy = one.culprit ? 0 : since + release; ; ) {
      yield* Effect.sleep(millis.betweenLooks)
      if (one.python.activity !== undefined) yield* ask(links, one.rank, one.python)
      const now = yield* Clock.currentTimeMillis
      const patience = patienceFor(one, seenBeforeSignal)
      if (patience === undefined) since = now
      else if (mayBeReleased(one)) releasedBy = now + release
      else if (now - since >= patience && now >= releasedBy) return
    }
  })

  const finalized = ({ culprit, python }: Watched) =>
    Effect.zipRight(
      python.finalizing.await,
      Effect.suspend(() => (python.raised && !culprit ? Effect.void : Effect.sleep(millis.finalizing)))
    )

  const catches = ({ pid, rank }: Watched) =>
    rank.trapping !== pid && hasSignal(processInfo(pid)?.caught ?? 0, "SIGTERM")
  const handling = all.filter(catches)
  const firstLook = (one: Watched) =>
    Effect.raceAll([ask(links, one.rank, one.python), one.python.finalizing.await, one.rank.process.exit])
  yield* Effect.timeoutOption(Effect.forEach(handling, firstLook, { concurrency: "unbounded" }), millis.firstAnswer)
  for (const one of handling) if (one.python.activity?.handler === "inert" && !one.python.raised) yield* kill(one)
  const watched = new Map(
    handling.flatMap((one) => {
      const { activity } = one.python
      return activity?.handler === "native" ? [] : [[one, untilBlocked(one, activity !== undefined)] as const]
    })
  )

  return (culpritsDone: Effect.Effect<void>): Effect.Effect<void> =>
    Effect.forEach(
      all,
      (one) => {
        const blocked = Effect.zipRight(one.culprit ? culpritsDone : Effect.void, watched.get(one) ?? Effect.never)
        return Effect.zipRight(Effect.raceFirst(finalized(one), blocked), kill(one))
      },
      { concurrency: "unbounded", discard: true }
    )
})
