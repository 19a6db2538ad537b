import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type * as Mailbox from "effect/Mailbox"
import * as Schema from "effect/Schema"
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

/** Where a node listens. `key` is part of the secret of links to it. */
export const Contact = Schema.Struct({ host: Schema.String, port: Schema.Int, key: Schema.String })
export type Contact = typeof Contact.Type

/** Carries JSON values between two nodes, in order. A value may also have a `Uint8Array` as its field `bytes`. */
export interface Channel {
  /** Never waits. What is sent on a closed channel is dropped. */
  readonly send: (frame: unknown) => void
  /** Ends when either side has closed the channel. */
  readonly incoming: Mailbox.ReadonlyMailbox<unknown>
  /** What was sent before is still delivered. */
  readonly close: () => void
}

/** Direct links between any two nodes, which keep bulk data apart from the messages of an attempt. */
export interface Channels {
  /** The nodes of the attempt that this node leads, in rank order. */
  readonly contacts: Effect.Effect<ReadonlyArray<Contact>>
  readonly open: (contact: Contact) => Effect.Effect<Channel, { readonly reason: string }, Scope.Scope>
  /** Those that other nodes have opened. */
  readonly accepted: Mailbox.ReadonlyMailbox<Channel>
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
    /** Whether this is the one node that tells the outside of the last verdict, or of the end. By default it is. */
    readonly speaksOf?: ((news: "verdict" | "end") => boolean) | undefined
    /** Without them, the snapshots of a job on several nodes go to disk. */
    readonly channels?: Channels | undefined
  }
>() {}

/** Whether an outcome goes through the restart schedule, and so into the job's history. */
export const isCharged = (outcome: Outcome): outcome is Failed & { readonly retry: "policy" } =>
  outcome._tag === "Failed" && outcome.retry === "policy"
