import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { JobError } from "../../../errors/job.js"
import type { Attempt, Failed, Outcome, SharedStack } from "../../../services/Attempt.js"
import type { JobEvent } from "../../../services/Journal.js"
import type { SupervisorMessage, WorkerMessage } from "../../../services/Protocol.js"
import type { Settings } from "../../../services/Settings.js"
import type { Inspected, StopRequested, WorkerEvent } from "../../../services/WorkerGroup.js"
import type { Deadlines } from "./deadlines.js"
import type { RankState } from "./ranks.js"

export interface FailOptions {
  /** `policy` unless given. */
  readonly retry?: Failed["retry"]
  readonly notes?: ReadonlyArray<string>
  /**
   * For hangs: every living rank's stack is taken first, and this makes the final error from them. No other cause can
   * replace it meanwhile.
   */
  readonly withStacks?: (inspections: ReadonlyArray<Inspected>) => JobError
}

/** What a rule can see and do. Handlers, deadlines, alarms and continuations run one at a time. */
export interface Watch extends Deadlines {
  readonly attempt: Attempt
  readonly settings: Settings
  /** Every node's ranks, by global rank. */
  readonly ranks: ReadonlyArray<RankState>
  /**
   * Set with one-for-one recovery. A rank that runs on from the attempt before is then the same object in `ranks`, time
   * goes on from there, and `before` is how that attempt ended.
   */
  readonly oneForOne: { readonly before: Outcome | undefined } | undefined
  /** Milliseconds since the watch began, less any time during which the supervisor was suspended. */
  readonly now: () => number
  /** The time from `since` until now, in whole milliseconds. */
  readonly elapsed: (since: number) => Duration.Duration
  /** The request to stop, once one has come. */
  readonly stopping: () => StopRequested["reason"] | undefined
  /** Acts as if the request had come from outside. */
  readonly requestStop: (reason: StopRequested["reason"]) => Effect.Effect<void>
  readonly send: (ranks: ReadonlyArray<number>, message: SupervisorMessage) => Effect.Effect<void>
  readonly record: (event: JobEvent) => Effect.Effect<void>
  /** Records a warning about this attempt. */
  readonly warn: (
    topic: string,
    message: string,
    about?: { readonly ranks: ReadonlyArray<number>; readonly stacks?: ReadonlyArray<SharedStack> }
  ) => Effect.Effect<void>
  /**
   * Runs `ring` at the time `at`, in place of any alarm or deadline with that key. It is for polls and short pauses: a
   * limit on a wait is a `deadline`.
   */
  readonly alarm: (key: string, at: number, ring: Effect.Effect<void>) => void
  readonly cancel: (key: string) => void
  /** Runs slow work while events go on. `then` gets its result, unless the attempt has its outcome by then. */
  readonly background: <A>(work: Effect.Effect<A>, then: (result: A) => Effect.Effect<void>) => Effect.Effect<void>
  /** Runs work for which a rank waits. Its time counts against no rank's deadline. */
  readonly holdingUp: <A, E>(work: Effect.Effect<A, E>) => Effect.Effect<A, E>
  /** Looks at ranks without disturbing them, and continues with those that answered. */
  readonly inspect: (
    ranks: ReadonlyArray<number>,
    then: (inspections: ReadonlyArray<Inspected>) => Effect.Effect<void>
  ) => Effect.Effect<void>
  /** Asks each rule's `explain`, in order. */
  readonly explain: (casualties: Casualties) => Explanation | undefined
  /** The latest of all rules' `progressAt`, and of the end of the rank's last section; `now` while it is in one. */
  readonly progressAt: (rank: RankState) => number
  /** A setting's limit on a wait for the `late` ranks that began at `since`. For `auto`, it is a rule's `learnedLimit`. */
  readonly limitFor: (setting: Duration.Duration | "auto", wait: () => LateWait) => Duration.Duration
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

export interface LateWait {
  readonly since: number
  readonly late: () => ReadonlyArray<number>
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
  /** How long after the first casualty to wait for the peer's own report, which would be better evidence. */
  readonly patience?: number
}

type Handlers<Union extends { readonly _tag: string }, Rest extends ReadonlyArray<unknown>> = {
  readonly [Tag in Union["_tag"]]?: (value: Extract<Union, { _tag: Tag }>, ...rest: Rest) => Effect.Effect<void>
}

/** One concern of the watchdog, in one attempt. It hears nothing more once the attempt has its outcome. */
export interface Rule {
  /** Sees a rank's event before any handler. To replace or drop it, it returns an Effect of what they are to hear. */
  readonly intercept?: (event: WorkerEvent, from: RankState) => Effect.Effect<WorkerEvent | undefined> | undefined
  readonly said?: Handlers<WorkerMessage, [from: RankState]>
  readonly on?: Handlers<Exclude<WorkerEvent, { _tag: "Said" }>, []>
  /** These ranks failed only because they were waiting for a peer. Names that peer, if the rule knows it. */
  readonly explain?: (casualties: Casualties) => Explanation | undefined
  /** When the rule last saw this rank get on with its work; `now` while the rank waits for others. */
  readonly progressAt?: (rank: RankState) => number
  readonly learnedLimit?: (wait: LateWait) => Duration.Duration
  /** Hears every rule's warnings. */
  readonly warned?: (topic: string, message: string, ranks: ReadonlyArray<number>) => void
  readonly served?: () => ReadonlyArray<Served>
  /** Whether the rank waits inside PyTorch or the like. This rule then reports any `served` that the rank holds up. */
  readonly isBlocked?: (rank: number) => boolean
  /** Whether the workers will stop by themselves, so that the grace period should be spent waiting for them. */
  readonly savesOnStop?: (reason: StopRequested["reason"]) => boolean
  /** For how many milliseconds to go on updating `ranks` before any rule concludes. The restart waits for this. */
  readonly concludeAfter?: (outcome: Outcome) => number
  /** Amends the outcome, as by adding a note. It must be quick: the restart waits for it. */
  readonly conclude?: (outcome: Outcome) => Effect.Effect<Outcome>
}

/** A rule's second stage, which runs for each attempt. */
export type MakeRule = (watch: Watch) => Effect.Effect<Rule, never, Scope.Scope>

/** A rule's first stage, which runs once for the job. What it keeps lasts across the attempts that this node leads. */
export type JobRule = Effect.Effect<MakeRule>

/** A rule that keeps nothing from one attempt to the next. */
export const perAttempt = (make: (watch: Watch) => Rule): JobRule =>
  Effect.succeed((watch) => Effect.sync(() => make(watch)))

/** A rule that remembers something of each rank for as long as the rank runs, which may be for many attempts. */
export const withMemory = <T>(make: (watch: Watch, memory: WeakMap<RankState, T>) => Rule): JobRule =>
  Effect.suspend(() => {
    const memory = new WeakMap<RankState, T>()
    return perAttempt((watch) => make(watch, memory))
  })
