import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { JobError } from "../errors/job.js"
import type { Attempt, ChargedFailure, Failed, Outcome, Verdict } from "./Attempt.js"
import type { Placement } from "./Devices.js"
import type { LocalWorkers, Workers } from "./WorkerGroup.js"

/** How to reach an attempt's verdict. Every node has one, and the node that leads the attempt uses it. */
export interface Judge {
  /** Watches the workers of every node until the attempt has an outcome. */
  readonly watch: (workers: Workers) => Effect.Effect<Outcome, never, Scope.Scope>
  /**
   * Puts an outcome to the restart schedule. `newFailures` holds, in order, the job's charged failures that no earlier
   * call was given, and `now` is on the same clock as they are.
   */
  readonly decide: (outcome: Outcome, newFailures: ReadonlyArray<ChargedFailure>, now: number) => Effect.Effect<Verdict>
}

/** This node's place in one attempt. */
export interface Membership {
  readonly attempt: Attempt
  /** Waits for the attempt's one verdict, given this node's workers. A node that is cut off stops them sooner. */
  readonly settle: (workers: LocalWorkers, judge: Judge) => Effect.Effect<Verdict, never, Scope.Scope>
}

/** Agrees with the other nodes, if any, on who takes part in each attempt and on how it ended. */
export class Rendezvous extends Context.Tag("effect-regroup/Rendezvous")<
  Rendezvous,
  {
    /**
     * Waits for a place in the next attempt. A spare that was never needed gets the job's last verdict instead.
     * A failure ends the job on this node. A newcomer to a running job runs `prepare` first, while the others train on.
     */
    readonly join: (
      placement: Placement,
      prepare: Effect.Effect<void>
    ) => Effect.Effect<Membership | Verdict, JobError, Scope.Scope>
  }
>() {}

/** Whether an outcome goes through the restart schedule, and so into the job's history. */
export const isCharged = (outcome: Outcome): outcome is Failed & { readonly retry: "policy" } =>
  outcome._tag === "Failed" && outcome.retry === "policy"
