import * as Effect from "effect/Effect"
import { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import { perAttempt } from "../engine/rule.js"

/** A warm rank must not go on with a module that was prepared with other variables than the script has now set. */
export const staleRanks = perAttempt((watch) => {
  const attempt = watch.attempt.number
  let told = false

  return {
    said: {
      Stale: ({ alone, module, variable }, { rank, started }) => {
        const cause = `the script has not set ${variable} as it had when ${module} was imported for warm restarts`
        // Only a warm rank may have a restart for free.
        if (!started?.warm || (alone && told)) return Effect.void
        if (!alone) return watch.fail(new WorkerGroupStartupFailedError({ ranks: [rank], cause }), { retry: "free" })
        told = true
        const message = `attempt ${attempt} starts cold: ${cause}`
        return watch.record({ _tag: "Notice", level: "info", topic: "warm", message, attempt, ranks: [rank] })
      }
    }
  }
})
