import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import type { Failed } from "../../services/Attempt.js"
import type { Links } from "./control.js"
import type { Family } from "./family.js"
import { hasSignal, processInfo, signal } from "./procfs.js"
import type { PythonProcess } from "./pythonProcess.js"
import type { Rank } from "./rank.js"

/* After a failure the grace period is for processes that work. These rules find the Python processes that do not. */

const millis = {
  /** For the answer that comes before the signal. It needs the GIL. */
  firstAnswer: 1000,
  betweenLooks: 50,
  /** A blocked culprit goes first, since its end releases the others' collectives and lets their handlers run. */
  blockedCulprit: 1000,
  blockedCasualty: 1500,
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

/**
 * Call it before the ranks are signalled. It kills those whose handler is known to be of no use. It gives the
 * effect that kills each other idle process, given the moment at which the culprits have had their time to exit.
 */
export const watchIdlers = Effect.fnUntraced(function* (
  family: Family,
  ranks: ReadonlyArray<Rank>,
  links: Links,
  { casualties }: Failed
) {
  const look = family.census()
  const all = ranks.flatMap((rank) =>
    [...rank.pythons]
      .filter(([pid]) => links.pids(rank.rank).includes(pid))
      .map(([pid, python]): Watched => ({ pid, python, rank, culprit: !casualties.includes(rank.rank) }))
  )
  let lastKillAt = 0
  // A worker may name any process in its `Hello`.
  const kill = ({ pid }: Watched) =>
    Effect.map(Clock.currentTimeMillis, (now) => {
      if (look([pid]).length > 0 && signal(pid, "SIGKILL")) lastKillAt = now
    })

  const ask = ({ python, rank }: Watched) =>
    Effect.suspend(() => {
      python.answered.unsafeClose()
      links.send([rank.rank], { _tag: "ActivityRequest" })
      return python.answered.await
    })

  /** How long the process may stay as it is, or nothing if it works. */
  const patienceFor = ({ culprit, pid, python: { activity, waits } }: Watched, seenBeforeSignal: boolean) => {
    const blocked = culprit ? millis.blockedCulprit : millis.blockedCasualty
    const state = activity?.state
    if (state === "waiting" || (waits && state !== "working")) return blocked
    if (state !== "unmoved" || !seenBeforeSignal) return undefined
    return processInfo(pid)?.state === "R" ? millis.computing : blocked
  }

  /** A process that has answered once and then falls silent is busy with the GIL, as when it pickles its state. */
  const untilBlocked = Effect.fnUntraced(function* (one: Watched, seenBeforeSignal: boolean) {
    if (Option.isNone(yield* Effect.timeoutOption(one.python.answered.await, millis.computing))) return
    for (let since = yield* Clock.currentTimeMillis; ; ) {
      yield* Effect.sleep(millis.betweenLooks)
      yield* ask(one)
      const now = yield* Clock.currentTimeMillis
      const patience = patienceFor(one, seenBeforeSignal)
      if (patience === undefined) since = now
      else if (now - Math.max(since, one.culprit ? 0 : lastKillAt) >= patience) return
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
  const firstLook = (one: Watched) => Effect.raceAll([ask(one), one.python.finalizing.await, one.rank.process.exit])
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
        const blocked = Effect.zipRight(culpritsDone, watched.get(one) ?? Effect.never)
        return Effect.zipRight(Effect.raceFirst(finalized(one), blocked), kill(one))
      },
      { concurrency: "unbounded", discard: true }
    )
})
