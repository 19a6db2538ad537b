import * as Effect from "effect/Effect"
import type { RankState } from "../engine/ranks.js"
import { withMemory } from "../engine/rule.js"

/** Tells the ranks that drain at their own pace of a stop, and ends the attempt when they have gone. */
export const draining = withMemory<"drains" | "polls">((watch, stopsBy) => {
  const waitedFor = new Set(watch.ranks.filter((rank) => stopsBy.has(rank) && rank.exit === undefined))
  const told = new Set<RankState>()

  const tell = Effect.suspend(() => {
    const stop = watch.stopping()
    const ranks = [...waitedFor].filter((rank) => stopsBy.get(rank) === "drains" && !told.has(rank))
    if (stop === undefined || ranks.length === 0) return Effect.void
    for (const rank of ranks) told.add(rank)
    const reason = stop._tag === "Resized" ? "resize" : "stop"
    return watch.send(
      ranks.map(({ rank }) => rank),
      { _tag: "Drain", reason }
    )
  })

  return {
    said: {
      WatchDrain: (_, from) => {
        stopsBy.set(from, "drains")
        waitedFor.add(from)
        return tell
      },
      WatchStop: (_, from) =>
        Effect.sync(() => {
          if (!stopsBy.has(from)) stopsBy.set(from, "polls")
          waitedFor.add(from)
        })
    },
    on: {
      StopRequested: () => tell,
      Exited: ({ code, rank }) => {
        const [state, stop] = [watch.ranks[rank], watch.stopping()]
        const isGone = code === 0 || watch.oneForOne !== undefined
        const last = isGone && state !== undefined && waitedFor.delete(state) && waitedFor.size === 0
        return last && stop !== undefined && told.size > 0 ? watch.end(stop) : Effect.void
      }
    },
    savesOnStop: () => [...waitedFor].some((rank) => stopsBy.get(rank) === "drains")
  }
})
