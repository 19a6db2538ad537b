import * as Effect from "effect/Effect"
import type { RankState } from "../../engine/ranks.js"
import { withMemory } from "../../engine/rule.js"
import { lateAfter } from "./learning.js"
import { exitMillis, failSilent, type LastSign, oldestSign, silentFor } from "./silentRanks.js"

/** Ready ranks must get on with their work. One that waits for others, or for a request, is not at fault. */
export const progress = withMemory<number>((watch, reportedAt) => {
  const lastSign: LastSign = (rank) => (reportedAt.has(rank) && !rank.done ? watch.progressAt(rank) : undefined)

  watch.deadline({
    key: "progress",
    since: 0,
    movedAt: () => oldestSign(watch, lastSign),
    limit: () =>
      watch.limitFor(watch.settings.progressTimeout, () => ({
        since: oldestSign(watch, lastSign) ?? watch.now(),
        late: () => silentFor(watch, lastSign, lateAfter)
      })),
    expire: (timeout) => failSilent(watch, { check: "progress", timeout, lastSign })
  })

  const note = (_: unknown, rank: RankState) => Effect.sync(() => void reportedAt.set(rank, watch.now()))
  const excuse = (_: unknown, rank: RankState) =>
    Effect.sync(() => void (reportedAt.has(rank) && reportedAt.set(rank, watch.now() + exitMillis)))

  const load = (_: unknown, rank: RankState) => (reportedAt.has(rank) ? note(_, rank) : Effect.void)

  return {
    said: { Ready: note, Report: note, Exiting: excuse, Load: load },
    progressAt: (rank) => Math.max(reportedAt.get(rank) ?? 0, rank.idle ? watch.now() : 0)
  }
})
