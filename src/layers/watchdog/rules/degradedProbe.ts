import * as Effect from "effect/Effect"
import { formatRanks } from "../../../errors/format.js"
import type { JobRule } from "../engine/rule.js"

/** Warns that part of the probe does not work. Every rank of every attempt would say the same, so it warns once a job. */
export const degradedProbe: JobRule = Effect.sync(() => {
  let warned = false

  return (watch) =>
    Effect.succeed({
      said: {
        Degraded: ({ reason }, { rank }) => {
          if (warned) return Effect.void
          warned = true
          return watch.warn("probe", `in ${formatRanks([rank])}, ${reason.slice(0, 500)}; the job runs on`)
        }
      }
    })
})
