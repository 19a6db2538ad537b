import * as Context from "effect/Context"
import type * as Duration from "effect/Duration"
import type * as Effect from "effect/Effect"
import type * as Mailbox from "effect/Mailbox"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import { Rank, Ranks } from "../errors/fields.js"
import { JobError } from "../errors/job.js"
import type { WorkerGroupStartupFailedError } from "../errors/worker.js"
import type { Attempt, Verdict } from "./Attempt.js"
import type { Placement } from "./Devices.js"
import { SupervisorMessage, WorkerMessage } from "./Protocol.js"

/** A rank is running. It comes before any other event of that rank. */
const Started = Schema.TaggedStruct("Started", {
  rank: Rank,
  /** Absent for a fiber. */
  pid: Schema.optional(Schema.Int),
  /** Whether the rank must say `Ready` within the startup timeout. An unchanged script need not. */
  mustBeReady: Schema.Boolean,
  warm: Schema.Boolean,
  /** The rank started warm, and a failure before it is `Ready` earns the job a free, cold retry. */
  onTrial: Schema.Boolean
})

const Said = Schema.TaggedStruct("Said", { rank: Rank, message: WorkerMessage })

/** The rank's last connection has closed, so no more heartbeats are due. */
const Disconnected = Schema.TaggedStruct("Disconnected", { rank: Rank })

/** The rank wrote to its standard streams. At most a few a second. */
const Printed = Schema.TaggedStruct("Printed", { rank: Rank })

/** A rank has ended. It comes after all that the rank said. */
export const Exited = Schema.TaggedStruct("Exited", {
  rank: Rank,
  code: Schema.NullOr(Schema.Int),
  signal: Schema.NullOr(Schema.String),
  /** The end of its standard error, else of its standard output. */
  lastOutput: Schema.String,
  /** What torch's `@record` wrote to the rank's error file. */
  recorded: Schema.optional(Schema.Struct({ summary: Schema.String, traceback: Schema.String })),
  /** The stack that a fatal signal left behind. */
  stack: Schema.optional(Schema.String),
  /** The kernel's count of out-of-memory kills rose. */
  outOfMemory: Schema.Boolean
})
export type Exited = typeof Exited.Type

/** The answer to `Inspect`. */
export const Inspected = Schema.TaggedStruct("Inspected", {
  rank: Rank,
  state: Schema.Literal("running", "sleeping", "stopped", "uninterruptible", "gone"),
  stack: Schema.optional(Schema.String)
})
export type Inspected = typeof Inspected.Type

/** Something outside the ranks ends the attempt: a failed start, a failed device check, a lost node. */
const Faulted = Schema.TaggedStruct("Faulted", { error: JobError })

/** The job should stop, or make way for a group of another size. Workers that can save first are asked to. */
export const StopRequested = Schema.TaggedStruct("StopRequested", {
  reason: Schema.Union(
    Schema.TaggedStruct("Interrupted", { signal: Schema.String }),
    Schema.TaggedStruct("Resized", { reason: Schema.String })
  )
})
export type StopRequested = typeof StopRequested.Type

/** Events and commands are plain data, so that one node can watch the workers of all. */
export const WorkerEvent = Schema.Union(Started, Said, Disconnected, Printed, Exited, Inspected, Faulted, StopRequested)
export type WorkerEvent = typeof WorkerEvent.Type

export const WorkerCommand = Schema.Union(
  Schema.TaggedStruct("Send", { ranks: Ranks, message: SupervisorMessage }),
  /**
   * Each rank gets one `Inspected`, within two seconds, and its stack is saved. `last` says that the ranks are about
   * to be stopped, which allows means that would disturb a healthy one.
   */
  Schema.TaggedStruct("Inspect", { ranks: Ranks, last: Schema.Boolean })
)
export type WorkerCommand = typeof WorkerCommand.Type

/** The running workers of one attempt. */
export interface Workers {
  readonly events: Mailbox.Mailbox<WorkerEvent>
  /** Never waits for a worker. */
  readonly command: (command: WorkerCommand) => Effect.Effect<void>
}

export interface LocalWorkers extends Workers {
  /**
   * Ends every worker: asks, waits out `grace`, then forces. Closing the attempt's scope without it does the same, as
   * for a job that ends.
   */
  readonly stop: (verdict: Verdict, grace: Duration.Duration) => Effect.Effect<void>
}

/** Starts this node's workers. Fibers, processes and warm starts are layers of it. */
export class WorkerGroup extends Context.Tag("effect-regroup/WorkerGroup")<
  WorkerGroup,
  {
    readonly start: (
      attempt: Attempt,
      placement: Placement
    ) => Effect.Effect<LocalWorkers, WorkerGroupStartupFailedError, Scope.Scope>
    /** Does ahead of time what makes a first `start` slow, and returns when that is done or has taken too long. */
    readonly prepare?: ((placement: Placement) => Effect.Effect<void>) | undefined
  }
>() {}
