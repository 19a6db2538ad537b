import * as Effect from "effect/Effect"
import type { Outcome } from "../../../../services/Attempt.js"
import { withMemory } from "../../engine/rule.js"

/**
 * Picks the call of `should_stop` at which every rank stops: the first that none has made yet. Until a stop is
 * pending, the ranks count their calls in silence. Ranks that start one by one share no count, so each stops at its next.
 */
export const stopping = withMemory<true>((watch, watching) => {
  const watchers = new Set(watch.ranks.flatMap((rank) => (watching.has(rank) && !rank.exit ? [rank.rank] : [])))
  /** While a poll is on, the ranks whose count is not in. */
  let unanswered: Set<number> | undefined
  let polled = false
  let most = 0
  let call: number | null = null
  let oneFinished = false
  let told = false

  const plan = () => {
    unanswered = undefined
    // Some rank has done all the work, and will join no save. The others had better finish too.
    call = oneFinished ? null : most + 1
    return watch.send([...watchers], { _tag: "StopPlan", call })
  }

  const heardFrom = (rank: number) => (unanswered?.delete(rank) && unanswered.size === 0 ? plan() : Effect.void)

  const poll = () => {
    if (polled || watchers.size === 0) return Effect.void
    polled = true
    if (!watch.oneForOne) {
      if (oneFinished) return Effect.void
      unanswered = new Set(watchers)
    }
    return watch.send([...watchers], { _tag: "StopPoll" })
  }

  const finish = (rank: number) => {
    oneFinished ||= watchers.has(rank)
    return heardFrom(rank)
  }

  const conclude = (outcome: Outcome): Outcome => {
    const stopped = outcome._tag === "Interrupted" || outcome._tag === "Resized"
    const ranToTheEnd = watchers.size > 0 && !told && watch.ranks.every(({ exit }) => exit?.code === 0)
    return stopped && ranToTheEnd ? { _tag: "Succeeded", results: watch.ranks.map(({ result }) => result) } : outcome
  }

  return {
    said: {
      WatchStop: (_, from) => {
        const { rank } = from
        watchers.add(rank)
        watching.set(from, true)
        if (watch.oneForOne) return watch.send([rank], { _tag: "StopPlan", call: watch.stopping() ? 1 : null })
        // One that comes during a poll has made no call yet, and gets the plan with the others.
        return unanswered === undefined ? watch.send([rank], { _tag: "StopPlan", call }) : Effect.void
      },
      StopCount: ({ calls }, { rank }) => {
        if (watch.oneForOne) return watch.send([rank], { _tag: "StopPlan", call: calls + 1 })
        most = Math.max(most, calls)
        return heardFrom(rank)
      },
      Stopping: () =>
        Effect.sync(() => {
          told = true
        }),
      Signalled: ({ signal }) => watch.requestStop({ _tag: "Interrupted", signal }),
      Done: (_, { rank }) => finish(rank)
    },
    on: { StopRequested: poll, Exited: ({ code, rank }) => (code === 0 ? finish(rank) : Effect.void) },
    savesOnStop: () => watchers.size > 0,
    conclude: (outcome) => Effect.succeed(conclude(outcome))
  }
})
