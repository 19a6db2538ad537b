import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { WorkerHealthCheckFailedError } from "../../../errors/worker.js"
import type { Outcome, Verdict } from "../../../services/Attempt.js"
import type { Contact, Judge } from "../../../services/Rendezvous.js"
import type { WorkerEvent, Workers } from "../../../services/WorkerGroup.js"
import type { Peer } from "./peer.js"
import type { Decision } from "./records.js"

/** An outcome that one node wants to be the attempt's. */
export interface Proposal extends Pick<Decision, "evicted" | "suspect" | "moved"> {
  readonly outcome: Outcome
  /** Members that are alive, and will not come back. */
  readonly leaving: ReadonlyArray<string>
}

/** A node's part in one attempt: it leads, or it follows. */
export interface Role {
  /** Where the members listen. Only the leader knows. */
  readonly contacts?: Effect.Effect<ReadonlyArray<Contact>>
  readonly peers: ReadonlyArray<Peer>
  /** Returns once the attempt is sure to be the job's current one. */
  readonly confirm: Effect.Effect<void>
  /** The failure of this node's own device check, if it failed. */
  readonly failedCheck: () => WorkerHealthCheckFailedError | undefined
  /** Leads or follows for as long as the scope lasts. It returns if this node has an outcome to propose. */
  readonly propose: (workers: Workers, judge: Judge) => Effect.Effect<Proposal, never, Scope.Scope>
  /** Waits for the stored verdict, and adds the ranks' results, which the store does not hold. */
  readonly verdict: (stored: Effect.Effect<Verdict>) => Effect.Effect<Verdict>
}

export const failedCheckIn = (event: WorkerEvent): WorkerHealthCheckFailedError | undefined =>
  event._tag === "Faulted" && event.error._tag === "WorkerHealthCheckFailedError" ? event.error : undefined
