import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Attempt, Outcome } from "./Attempt.js"
import type { Workers } from "./WorkerGroup.js"

/** The supervisor's end of the `Monitor`: it matches collectives, keeps deadlines and names the cause. */
export class Watchdog extends Context.Tag("effect-regroup/Watchdog")<
  Watchdog,
  {
    /** Gives the attempt's outcome. Until the scope closes, it goes on recording what the ranks report. */
    readonly watch: (attempt: Attempt, workers: Workers) => Effect.Effect<Outcome, never, Scope.Scope>
    /** Runs on every node once a job has ended without success, and saves what would be lost with its memory. */
    readonly finish?: Effect.Effect<void> | undefined
  }
>() {}
