import * as Effect from "effect/Effect"
import { adviseExcluding } from "../../../../errors/format.js"
import { categoryOf } from "../../../../errors/traits.js"
import { withNote } from "../../../../services/Attempt.js"
import { perAttempt } from "../../engine/rule.js"

/** Names the host to exclude. Whether the job goes on without it is for the rendezvous to say. */
export const hardware = perAttempt(() => ({
  conclude: (outcome) =>
    Effect.succeed(
      outcome._tag === "Failed" && "host" in outcome.error && categoryOf(outcome.error) === "hardware"
        ? withNote(outcome, adviseExcluding(outcome.error.host))
        : outcome
    )
}))
