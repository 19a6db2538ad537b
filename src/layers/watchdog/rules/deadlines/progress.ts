import * as Effect from "effect/Effect"
import type { RankState } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"
import { exitMillis, failSilent, type LastSign, oldestSign } from "./silentRanks.js"

/** Ready ranks must get on with their work. One that waits for others is not at fault. */
export const progress = perAttempt((watch) => {
  const reportedAt = new Map<number, number>()
  const lastSign: LastSign = (rank) => (reportedAt.has(rank.rank) && !rank.done ? watch.progressAt(rank) : undefined)

  watch.deadline({
    key: "progress",
    since: 0,
    movedAt: () => oldestSign(watch, lastSign),
    limit: () => watch.settings.progressTimeout,
    expire: (timeout) => failSilent(watch, { check: "progress", timeout, lastSign })
  })

  const note = (_: unknown, { rank }: RankState) => Effect.sync(() => void reportedAt.set(rank, watch.now()))
  const excuse = (_: unknown, { rank }: RankState) =>
    Effect.sync(() => void (reportedAt.has(rank) && reportedAt.set(rank, watch.now() + exitMillis)))

  return { said: { Ready: note, Report: note, Exiting: excuse }, progressAt: ({ rank }) => reportedAt.get(rank) ?? 0 }
})
