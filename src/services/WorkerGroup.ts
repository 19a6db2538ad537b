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

/** A rank is running. This is the rank's first event. */
const Started = Schema.TaggedStruct("Started", {
  rank: Rank,
  /** Absent only for a rank that shares the supervisor's event loop, which gets no time to catch up with the others. */
  pid: Schema.optional(Schema.Int),
  /** Whether the rank must send `Ready` within the startup timeout. A script that does not use Regroup need not. */
  mustBeReady: Schema.Boolean,
  warm: Schema.Boolean,
  /** The rank started warm. If it fails before it is `Ready`, the job retries cold, without spending a restart. */
  onTrial: Schema.Boolean
})

const Said = Schema.TaggedStruct("Said", { rank: Rank, message: WorkerMessage })

/** The rank's last connection has closed, so no more heartbeats are due. */
const Disconnected = Schema.TaggedStruct("Disconnected", { rank: Rank })

/** The rank wrote to its standard streams. At most a few a second. */
const Printed = Schema.TaggedStruct("Printed", { rank: Rank })

/** Regroup has stopped reading the rank's output, as the console or the disk is behind; or it reads on. */
const HeldUp = Schema.TaggedStruct("HeldUp", { rank: Rank, held: Schema.Boolean })

/** The memory of the rank's largest process has changed. Of the `limit` on its node, `free` bytes are left. */
const Measured = Schema.TaggedStruct("Measured", {
  rank: Rank,
  bytes: Schema.Number,
  free: Schema.Number,
  limit: Schema.Number
})

/** The last checkpoint that a node knows of. It is the job's `own`, or else an earlier job's in the run folder. */
const CheckpointKnown = Schema.TaggedStruct("CheckpointKnown", {
  path: Schema.String,
  step: Schema.Number,
  own: Schema.Boolean
})

/** A rank has ended. This event comes after all of the rank's messages. */
export const Exited = Schema.TaggedStruct("Exited", {
  rank: Rank,
  code: Schema.NullOr(Schema.Int),
  signal: Schema.NullOr(Schema.String),
  /** The end of its standard error, else of its standard output. */
  lastOutput: Schema.String,
  /** What torch's `@record` wrote to the rank's error file. */
  recorded: Schema.optional(Schema.Struct({ summary: Schema.String, traceback: Schema.String })),
  /** The stack that the rank wrote when a fatal signal hit it. */
  stack: Schema.optional(Schema.String),
  /** The kernel's count of out-of-memory kills rose. */
  outOfMemory: Schema.Boolean
})
export type Exited = typeof Exited.Type

/** The answer to `Inspect`. */
export const Inspected = Schema.TaggedStruct("Inspected", {
  rank: Rank,
  state: Schema.Literal("running", "sleeping", "stopped", "uninterruptible", "gone"),
  stack: Schema.optional(Schema.String),
  /** What its processes have used so far: milliseconds of CPU, and bytes read or written. `inKernel`: one waits for I/O. */
  usage: Schema.optional(Schema.Struct({ cpu: Schema.Number, io: Schema.Number, inKernel: Schema.Boolean }))
})
export type Inspected = typeof Inspected.Type

/** Something outside the ranks ends the attempt: a failed start, a failed device check, a lost node. */
const Faulted = Schema.TaggedStruct("Faulted", { error: JobError })

/** The job should stop, or restart with another number of nodes. Workers that can save first are asked to. */
export const StopRequested = Schema.TaggedStruct("StopRequested", {
  reason: Schema.Union(
    Schema.TaggedStruct("Interrupted", { signal: Schema.String }),
    Schema.TaggedStruct("Resized", { reason: Schema.String })
  )
})
export type StopRequested = typeof StopRequested.Type

/** Events and commands are plain data, so that one node can watch the workers of all. */
export const WorkerEvent = Schema.Union(
  Started,
  Said,
  Disconnected,
  Printed,
  HeldUp,
  Measured,
  CheckpointKnown,
  Exited,
  Inspected,
  Faulted,
  StopRequested
)
export type WorkerEvent = typeof WorkerEvent.Type

export const WorkerCommand = Schema.Union(
  Schema.TaggedStruct("Send", { ranks: Ranks, message: SupervisorMessage }),
  /**
   * Asks for each rank's state and stack. Each gives one `Inspected`, within two seconds, and its stack is saved.
   * `last` says that the ranks are about to be stopped, which allows methods that would disturb a healthy rank.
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
   * Ends every worker: asks, waits out `grace`, then forces. If the attempt's scope closes without this call, the
   * workers are stopped as for a job that ends.
   */
  readonly stop: (verdict: Verdict, grace: Duration.Duration) => Effect.Effect<void>
}

/**
 * Starts this node's workers. Its layers run them as fibers, as new processes or as forks of a warm template.
 *
 * @example
 * ```ts
 * import { Console, Effect, Layer } from "effect"
 * import { launch, WorkerGroup } from "effect-regroup"
 *
 * const workerGroup = Layer.effect(
 *   WorkerGroup,
 *   Effect.map(WorkerGroup, (group) => ({
 *     start: (attempt, placement) => Effect.andThen(Console.log("ranks", attempt.ranks), group.start(attempt, placement))
 *   }))
 * )
 * await Effect.runPromise(launch(Effect.void, { worldSize: 2, workerGroup })) // prints: ranks [ 0, 1 ]
 * ```
 */
export class WorkerGroup extends Context.Tag("effect-regroup/WorkerGroup")<
  WorkerGroup,
  {
    readonly start: (
      attempt: Attempt,
      placement: Placement
    ) => Effect.Effect<LocalWorkers, WorkerGroupStartupFailedError, Scope.Scope>
    /** Does the slow part of the first `start` ahead of time, and returns when that is done or has taken too long. */
    readonly prepare?: ((placement: Placement) => Effect.Effect<void>) | undefined
  }
>() {}
