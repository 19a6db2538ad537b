import * as Effect from "effect/Effect"
import { perAttempt } from "../../engine/rule.js"

/** A job that hung until its time limit must not pass for one that was pre-empted in good health. */
export const hungAtStop = perAttempt((watch) => {
  const warnings = new Map<string, { readonly message: string; readonly hasEnded: () => boolean }>()
  return {
    warned: (topic, message, ranks) => {
      if (topic !== "hang" && topic !== "silence") return
      const at = watch.now()
      const late = ranks.length === 0 ? watch.ranks : ranks.flatMap((rank) => watch.ranks[rank] ?? [])
      const hasEnded = () => late.every((rank) => (topic === "hang" ? rank.movedAt : rank.heardAt) > at)
      warnings.set(topic, { message, hasEnded })
    },
    conclude: (outcome) =>
      Effect.sync(() => {
        const hang = [...warnings.values()].find(({ hasEnded }) => !hasEnded())?.message
        return outcome._tag === "Interrupted" && hang !== undefined ? { ...outcome, hang } : outcome
      })
  }
})
