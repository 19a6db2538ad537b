import type * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type { SupervisorMessage, WorkerMessage } from "./Protocol.js"

export type Release = Extract<SupervisorMessage, { _tag: "Release" }>

export interface Inbox {
  /** Fails once the link has closed. */
  readonly take: Effect.Effect<SupervisorMessage, Cause.NoSuchElementException>
  /**
   * From now on, a `Release` with no message ahead of it goes straight to `handler`. Releases are nearly all the
   * traffic, and waking a reader for each would be among the costliest steps of a round.
   */
  readonly shortcut: (handler: (release: Release) => void) => void
}

/** A rank's two-way connection to its supervisor, for one attempt: a socket for a process, mailboxes for a fiber. */
export interface Link {
  /** Never waits for the supervisor. On a closed link the message is lost. */
  readonly send: (message: WorkerMessage) => Effect.Effect<void>
  readonly inbox: Inbox
}

/** Which rank this is, in which attempt and on which host. */
export interface RankIdentity {
  readonly rank: number
  readonly attempt: number
  readonly host: string
}

/** A `Link` after `Hello` and `Welcome`. The worker-side services are built on it, once for each attempt. */
export class WorkerLink extends Context.Tag("effect-regroup/WorkerLink")<
  WorkerLink,
  RankIdentity & {
    readonly worldSize: number
    readonly send: Link["send"]
    /**
     * Handles a kind of message for the rest of the attempt. Handlers run one at a time, so they must not wait.
     * `Teardown` comes exactly once, however the attempt ends, just after the worker's fiber is told to stop: it is
     * the time to release whatever a finalizer might wait for.
     */
    readonly on: <Tag extends SupervisorMessage["_tag"]>(
      tag: Tag,
      handler: (message: Extract<SupervisorMessage, { _tag: Tag }>) => Effect.Effect<void>
    ) => Effect.Effect<void>
  }
>() {}
