import * as Effect from "effect/Effect"
import { Journal } from "../../services/Journal.js"

/** Devices are looked at before every attempt, and what was said of them once need not be said again. */
export const makeSayOnce = Effect.map(Journal, (journal) => {
  const said = new Set<string>()
  return (level: "info" | "warning", message: string): Effect.Effect<void> =>
    Effect.suspend(() => {
      if (said.has(message)) return Effect.void
      said.add(message)
      return journal.record({ _tag: "Notice", level, topic: "devices", message })
    })
})
