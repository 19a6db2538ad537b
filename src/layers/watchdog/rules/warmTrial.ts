import * as Effect from "effect/Effect"
import { traitsOf } from "../../../errors/traits.js"
import type { Failed, Outcome } from "../../../services/Attempt.js"
import { perAttempt } from "../engine/rule.js"

/** A warm rank may die just after its first collective, while the other ranks' `Ready` is still on its way. */
const readyLagMillis = 250

/** A warm start that fails before any rank is ready may itself be the cause, so its restart is free. */
export const warmTrial = perAttempt((watch) => {
  const failedTrial = (outcome: Outcome): outcome is Failed =>
    outcome._tag === "Failed" &&
    outcome.retry !== "never" &&
    traitsOf(outcome.error).node !== "lost" &&
    watch.ranks.some((rank) => rank.started?.onTrial) &&
    !watch.ranks.some((rank) => rank.ready)

  return {
    concludeAfter: (outcome) => (failedTrial(outcome) ? readyLagMillis : 0),
    conclude: (outcome) => Effect.succeed(failedTrial(outcome) ? { ...outcome, retry: "free" } : outcome)
  }
})
