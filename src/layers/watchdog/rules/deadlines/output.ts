import * as Effect from "effect/Effect"
import { living, type RankState } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"
import { failSilent } from "./silentRanks.js"

/** Some rank must print. The deadline is on the whole group, since in most jobs one rank does the printing. */
export const output = perAttempt((watch) => {
  let printedAt = watch.now()
  const lastSign = (rank: RankState) => Math.max(printedAt, rank.leftSectionAt)

  watch.deadline({
    key: "output",
    since: 0,
    movedAt: () => {
      const ranks = living(watch.ranks)
      if (ranks.length === 0 || ranks.some(({ sections }) => sections > 0)) return undefined
      return ranks.reduce((latest, rank) => Math.max(latest, lastSign(rank)), 0)
    },
    limit: () => watch.settings.outputTimeout,
    expire: (timeout) => failSilent(watch, { check: "output", timeout, lastSign })
  })

  return {
    on: {
      Printed: () =>
        Effect.sync(() => {
          printedAt = watch.now()
        })
    }
  }
})
