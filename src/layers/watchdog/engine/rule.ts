import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { JobError } from "../../../errors/job.js"
import type { Exception } from "../../../errors/signatures.js"
import type { Attempt, Failed, Outcome } from "../../../services/Attempt.js"
import type { JobEvent } from "../../../services/Journal.js"
import type { SupervisorMessage, WorkerMessage } from "../../../services/Protocol.js"
import type { Died, Hold } from "../../../services/protocol/causes.js"
import type { Settings } from "../../../services/Settings.js"
import type { Exited, Inspected, StopRequested, WorkerEvent } from "../../../services/WorkerGroup.js"

/** A thread or child of a rank that died, and when. */
export type Death = Died & { readonly at: number }

/** What the watchdog knows of a rank. It is up to date before any rule hears of an event. */
export interface RankState {
  readonly rank: number
  readonly host: string
  readonly started: Extract<WorkerEvent, { _tag: "Started" }> | undefined
  /** The client's name, while the rank has a connection. */
  readonly client: string | undefined
  readonly ready: boolean
  /** When the rank last said anything. */
  readonly heardAt: number
  /** How many declared sections the rank is in, and when it last left one. */
  readonly sections: number
  readonly leftSectionAt: number
  /** The exception in whose handler the rank is, or from which it exited. */
  readonly handling: Exception | undefined
  /** The latest, the oldest first. */
  readonly deaths: ReadonlyArray<Death>
  readonly hold: Hold | undefined
  /** Set once the worker's function has returned. */
  readonly done: { readonly result: unknown } | undefined
  /** Set once the rank has ended. The attempt has succeeded when every rank has ended with code 0. */
  readonly exit: Exited | undefined
}

export interface FailOptions {
  /** `policy` unless given. */
  readonly retry?: Failed["retry"]
  readonly notes?: ReadonlyArray<string>
  /**
   * For hangs: every living rank's stack is taken first, and this gives the error again in their light. No other
   * cause can overtake it meanwhile.
   */
  readonly withStacks?: (inspections: ReadonlyArray<Inspected>) => JobError
}

/** What a rule can see and do. Handlers, alarms and continuations run one at a time. */
export interface Watch {
  readonly attempt: Attempt
  readonly settings: Settings
  /** Every node's ranks, by global rank. */
  readonly ranks: ReadonlyArray<RankState>
  /** Milliseconds since the watch began, less any time during which the supervisor was suspended. */
  readonly now: () => number
  /** The request to stop, once one has come. */
  readonly stopping: () => StopRequested["reason"] | undefined
  /** Acts as if the request had come from outside. */
  readonly requestStop: (reason: StopRequested["reason"]) => Effect.Effect<void>
  readonly send: (ranks: ReadonlyArray<number>, message: SupervisorMessage) => Effect.Effect<void>
  readonly record: (event: JobEvent) => Effect.Effect<void>
  /** Runs `ring` at `at` on the scale of `now`, in place of any alarm with that key. Infinity cancels. Cheap. */
  readonly alarm: (key: string, at: number, ring: Effect.Effect<void>) => void
  readonly cancel: (key: string) => void
  /** Does slow work aside, then takes its turn to continue, unless the attempt has its outcome by then. */
  readonly aside: <A>(work: Effect.Effect<A>, then: (result: A) => Effect.Effect<void>) => Effect.Effect<void>
  /** Looks at ranks without disturbing them, and continues with those that answered. */
  readonly inspect: (
    ranks: ReadonlyArray<number>,
    then: (inspections: ReadonlyArray<Inspected>) => Effect.Effect<void>
  ) => Effect.Effect<void>
  /** Asks each rule's `explain`, in order. */
  readonly explain: (casualties: Casualties) => Explanation | undefined
  /** The latest of all rules' `progressAt`, and of the end of the rank's last section; `now` while it is in one. */
  readonly progressAt: (rank: RankState) => number
  /** All rules' `served`. */
  readonly served: () => ReadonlyArray<Served>
  /** Whether any rule's `isBlocked` holds. */
  readonly isBlocked: (rank: number) => boolean
  /** Whether any rule's `savesOnStop` holds. */
  readonly savesOnStop: (reason: StopRequested["reason"]) => boolean
  /** Ends the attempt with this cause. The first call of `fail` or `end` wins. */
  readonly fail: (error: JobError, options?: FailOptions) => Effect.Effect<void>
  readonly end: (outcome: Exclude<Outcome, Failed>) => Effect.Effect<void>
}

/** An operation that the supervisor serves itself, in which some ranks wait for others. */
export interface Served {
  readonly operation: string
  readonly waiting: ReadonlyArray<number>
  readonly missing: ReadonlyArray<number>
  readonly hint?: string | undefined
}

/** Ranks that failed only because a peer was gone or late. */
export interface Casualties {
  readonly ranks: ReadonlyArray<number>
  /** When the first of them failed. */
  readonly since: number
  /** One of them gave up waiting, so the peer is late rather than gone. It may have named its limit. */
  readonly timeout: { readonly millis: number | undefined } | undefined
}

export interface Explanation extends FailOptions {
  readonly error: JobError
  /** How long after the first casualty the peer may still speak for itself, which would be better evidence. */
  readonly patience?: number
}

type Handlers<Union extends { readonly _tag: string }, Rest extends ReadonlyArray<unknown>> = {
  readonly [Tag in Union["_tag"]]?: (value: Extract<Union, { _tag: Tag }>, ...rest: Rest) => Effect.Effect<void>
}

/** One concern of the watchdog. It hears nothing more once the attempt has its outcome. */
export interface Rule {
  readonly said?: Handlers<WorkerMessage, [from: RankState]>
  readonly on?: Handlers<Exclude<WorkerEvent, { _tag: "Said" }>, []>
  /** These ranks failed only because they were waiting for a peer. Names that peer, if the rule knows it. */
  readonly explain?: (casualties: Casualties) => Explanation | undefined
  /** When the rule last saw this rank get on with its work; `now` while the rank waits for others. */
  readonly progressAt?: (rank: RankState) => number
  readonly served?: () => ReadonlyArray<Served>
  /** Whether the rank waits in an engine of its own. This rule then answers for any `served` that it holds up. */
  readonly isBlocked?: (rank: number) => boolean
  /** Whether the workers will stop by themselves, so that the grace period should be spent waiting for them. */
  readonly savesOnStop?: (reason: StopRequested["reason"]) => boolean
  /** The last word on the outcome, as to add a note. It must be quick: the restart waits for it. */
  readonly conclude?: (outcome: Outcome) => Effect.Effect<Outcome>
}

/** Makes a rule for one attempt. */
export type MakeRule = (watch: Watch) => Effect.Effect<Rule, never, Scope.Scope>
