import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { formatDuration, formatRanks, ranksThat } from "../../../../errors/format.js"
import { placeIn } from "../../../../errors/frames.js"
import type { Hold } from "../../../../services/protocol/causes.js"
import type { Inspected } from "../../../../services/WorkerGroup.js"
import { living, type RankState, rankNumbers, shareStacks } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"
import { awaitedDeath, errorOf } from "./deaths.js"

const keyOf = (hold: Hold | undefined) => JSON.stringify(hold)

const lockAdvice = "If no process holds it, one that was stopped has left it behind: delete it"

const describe = (held: ReadonlyArray<RankState>, waited: string, seen: ReadonlyArray<Inspected>) => {
  const [first] = held
  const who = ranksThat(rankNumbers(held), "has", "have")
  if (first?.hold?._tag === "LockFile")
    return `${who} waited ${waited} for the lock file ${first.hold.path}. ${lockAdvice}`
  const death = first && awaitedDeath(first)
  if (first !== undefined && death !== undefined) {
    const { place, summary } = errorOf(death, first.rank)
    return `${who} waited ${waited} for a thread that died of ${summary} (${place})`
  }
  const place = placeIn(seen.find(({ rank }) => rank === first?.rank)?.stack ?? "")
  const where = place === undefined ? "" : `, in ${place}`
  return `${who} finished the script, but a thread or child process that is no daemon has held up the exit for ${waited}${where}`
}

/** Warns of ranks that wait for something other than a rank, which no deadline on collectives sees. */
export const holds = perAttempt((watch) => {
  /** When each rank's hold began, until it is warned of. */
  const heldAt = new Map<number, number>()

  /** A script may train on a thread of its own, long after its last line. */
  const sinceOf = (rank: RankState) => Math.max(heldAt.get(rank.rank) ?? watch.now(), watch.progressAt(rank))

  /** Ranks that have been held by the same thing for half as long share the warning. */
  const warn = (rank: RankState, limit: Duration.Duration) => {
    const { hold } = rank
    if (hold === undefined || !heldAt.has(rank.rank)) return Effect.void
    const since = sinceOf(rank)
    const halfway = since + Duration.toMillis(limit) / 2
    const isAlike = (other: RankState) => keyOf(other.hold) === keyOf(hold) && sinceOf(other) <= halfway
    const alike = watch.ranks.filter((other) => heldAt.has(other.rank) && isAlike(other))
    for (const other of alike) heldAt.delete(other.rank)
    return watch.inspect(rankNumbers(alike), (seen) => {
      const held = alike.filter((other) => keyOf(other.hold) === keyOf(hold))
      if (held.length === 0) return Effect.void
      const message = describe(held, formatDuration(watch.now() - since), seen)
      return watch.warn("hang", message, { ranks: rankNumbers(held), stacks: shareStacks(seen) })
    })
  }

  /** The verdict on a hang names the lock too. */
  const lockNotes = (blamed: ReadonlyArray<number>) => {
    const waiting = living(watch.ranks).filter(({ hold, rank }) => hold?._tag === "LockFile" && blamed.includes(rank))
    const hold = waiting[0]?.hold
    if (hold?._tag !== "LockFile") return []
    const ranks = rankNumbers(waiting.filter((other) => keyOf(other.hold) === keyOf(hold)))
    return [`The lock file ${hold.path} held up ${formatRanks(ranks)}. ${lockAdvice}.`]
  }

  return {
    said: {
      Held: ({ by }, from) =>
        Effect.sync(() => {
          const [key, since] = [`hold ${from.rank}`, watch.now()]
          if (by === undefined) return watch.cancel(key)
          heldAt.set(from.rank, since)
          watch.deadline({
            key,
            since,
            movedAt: () => watch.progressAt(from),
            limit: () => watch.settings.hangWarn,
            expire: (limit) => warn(from, limit)
          })
        })
    },
    conclude: (outcome) =>
      Effect.succeed(
        outcome._tag === "Failed"
          ? { ...outcome, notes: [...outcome.notes, ...lockNotes(outcome.error.ranks)] }
          : outcome
      )
  }
})
