/** The services of a worker. They mean what the core's do, in src/services. */
import * as Context from "effect4/Context"
import type * as Duration from "effect4/Duration"
import * as Effect from "effect4/Effect"
import * as Layer from "effect4/Layer"
import type * as Option from "effect4/Option"
import type * as Schema from "effect4/Schema"
import type * as Scope from "effect4/Scope"
import type {
  CheckpointReadError,
  CheckpointWriteError,
  CollectiveError,
  CollectiveUsageError,
  JobError,
  StreamError,
  StreamSyncFailedError
} from "./errors.js"
import type { Inbox } from "./Inbox.js"
import type { CheckpointInfo, Metrics, NumericArray, ReduceOp, SaveOptions } from "./shapes.js"

/** What every worker is given. The `Scope` closes when the worker's attempt ends. */
export type WorkerServices =
  Checkpoints | Collective | DeviceStream | Inbox | Monitor | Recovery | Snapshots | Scope.Scope

export interface ReduceOptions {
  /** Overwrites the array with the result, which is faster than making a new one. If the call fails, the array is spoiled. */
  readonly inPlace?: boolean | undefined
}

/** What the members of a group do together. All must make the same calls in the same order. */
export interface Group {
  /** Waits until every member has reached the barrier. */
  readonly barrier: Effect.Effect<void, CollectiveError>
  /**
   * Gives every member the value of `root`, a global rank: by default the lowest. The other members' `value` is
   * ignored.
   */
  readonly broadcast: <A, RD, RE>(
    schema: Schema.Codec<A, unknown, RD, RE>,
    value: NoInfer<A> | undefined,
    options?: { readonly root?: number | undefined }
  ) => Effect.Effect<A, CollectiveError, RD | RE>
  /** Gives every member the values of all, in rank order. */
  readonly allGather: <A, RD, RE>(
    schema: Schema.Codec<A, unknown, RD, RE>,
    value: NoInfer<A>
  ) => Effect.Effect<ReadonlyArray<A>, CollectiveError, RD | RE>
  /** Combines the members' numbers, by default into their sum. It goes in rank order, so results repeat exactly. */
  readonly allReduce: {
    (value: number, op?: ReduceOp): Effect.Effect<number, CollectiveError>
    <T extends NumericArray>(values: T, op?: ReduceOp, options?: ReduceOptions): Effect.Effect<T, CollectiveError>
  }
}

/** A group of some of the ranks. It lasts until it is destroyed or the attempt ends. */
export interface Subgroup extends Group {
  readonly name: string
  /** The members' global ranks, in ascending order. */
  readonly ranks: ReadonlyArray<number>
  /** Leaves the group. Collectives that still need this rank fail with `CollectiveAbortedError`. */
  readonly destroy: Effect.Effect<void>
}

/** This worker's rank, and the collectives of the group of all ranks. */
export class Collective extends Context.Service<
  Collective,
  Group & {
    readonly rank: number
    readonly worldSize: number
    /** Counts from 0. */
    readonly attempt: number
    /** Joins a named subgroup, without waiting. Only its members call it, all with the same ranks. */
    readonly subgroup: (name: string, ranks: Iterable<number>) => Effect.Effect<Subgroup, CollectiveUsageError>
    /**
     * Fails this rank's waiting and later calls, in every group, with `CollectiveAbortedError`. If that ends the
     * worker, `cause` is what it reports. The next attempt starts with new groups.
     */
    readonly abort: (cause: JobError) => Effect.Effect<void>
    /** Whether the groups were aborted, so that only a new attempt can use them again. */
    readonly needsReinit: Effect.Effect<boolean>
  }
>()("effect-regroup/Collective") {}

/** What a worker tells its supervisor. No call waits for an answer. */
export class Monitor extends Context.Service<
  Monitor,
  {
    /** Ends the attempt with this error, unless another cause came first. `retry: false` ends the job too. */
    readonly signal: (error: unknown, options?: { readonly retry?: boolean | undefined }) => Effect.Effect<void>
    /** Says that this rank has started. Only a worker run with `readiness: "manual"` has to. */
    readonly ready: Effect.Effect<void>
    /** A sign of progress, for `progressTimeout`. */
    readonly progress: Effect.Effect<void>
    /** A sign of progress with figures, which go into the journal. */
    readonly report: (metrics: Metrics, options?: { readonly step?: number | undefined }) => Effect.Effect<void>
    /** Declares a slow phase. While it lasts, its own timeout, if any, replaces this rank's other deadlines. */
    readonly section: (
      name: string,
      options?: { readonly timeout?: Duration.Input | undefined }
    ) => <A, E, R>(self: Effect.Effect<A, E, R>) => Effect.Effect<A, E, R>
    /**
     * Runs `check` at each monitor interval until the scope closes. A failure, or `false`, ends the attempt. While a
     * check has not answered, the rank sends no heartbeat.
     */
    readonly healthCheck: <E, R>(
      name: string,
      check: Effect.Effect<unknown, E, R>
    ) => Effect.Effect<void, never, R | Scope.Scope>
  }
>()("effect-regroup/Monitor") {}

/** Work that has been queued on a stream. */
export interface Pending<A> {
  /** The work's value. If it is not there yet, this synchronizes the stream. */
  readonly result: Effect.Effect<A, StreamError>
}

/** An ordered queue of device work, which can be waited for with a deadline. */
export class DeviceStream extends Context.Service<
  DeviceStream,
  {
    /**
     * Adds work to the queue, without waiting for it. On a worker thread, `kernel` travels as its source text, so it
     * must not use variables from around it, and its arguments are copied.
     */
    readonly enqueue: <Args extends ReadonlyArray<unknown>, A>(
      kernel: (...args: Args) => A,
      ...args: Args
    ) => Effect.Effect<Pending<Awaited<A>>, StreamSyncFailedError>
    /**
     * Waits for all the work so far, one caller at a time. Past the deadline it aborts the caller's `Collective`,
     * gives the stream a bounded time to come back, and fails.
     */
    readonly synchronize: Effect.Effect<void, StreamError>
    /** The deadline of the next `synchronize`: 4 times longer after each timeout, and reset by a success. */
    readonly deadline: Effect.Effect<Duration.Duration>
    /** Drops the queue and refuses more work. The end of the stream's scope does the same. */
    readonly close: Effect.Effect<void>
  }
>()("effect-regroup/DeviceStream") {}

/** What a rank carries from one attempt to the next, when the job recovers in place. */
export class Recovery extends Context.Service<
  Recovery,
  {
    /** Whether this rank kept its memory from the attempt before. */
    readonly survived: boolean
    /** Builds a layer once in the rank's life, and releases it when the rank is replaced or the job ends. */
    readonly build: <A, E, R>(layer: Layer.Layer<A, E, R>) => Effect.Effect<Context.Context<A>, E, R>
    /**
     * A collective. Each rank lists the steps that it can resume from, and all get the newest that every rank lists:
     * that of the rank furthest behind, if the others still have it.
     */
    readonly agree: (steps: Iterable<number>) => Effect.Effect<Option.Option<number>, CollectiveError>
  }
>()("effect-regroup/Recovery") {
  /** The same layer, but a rank that survives a restart keeps its services. Layers are told apart by reference. */
  static readonly retain = <A, E, R>(layer: Layer.Layer<A, E, R>): Layer.Layer<A, E, R | Recovery> =>
    Layer.effectContext(Effect.flatMap(Recovery, (recovery) => recovery.build(layer)))
}

/** A committed checkpoint. `path` is a real folder, unless the job keeps its checkpoints in memory. */
export interface Checkpoint extends CheckpointInfo {
  readonly read: (name: string) => Effect.Effect<Uint8Array, CheckpointReadError>
  readonly readString: (name: string) => Effect.Effect<string, CheckpointReadError>
}

/** The empty folder of a save, which all its writers share. It has another path once it is committed. */
export interface CheckpointFolder {
  readonly path: string
  /** `name` is relative to the folder, and may have folders of its own. */
  readonly write: (name: string, content: string | Uint8Array) => Effect.Effect<void, CheckpointWriteError>
}

/** Saves and finds checkpoints, and says when to stop for one. */
export class Checkpoints extends Context.Service<
  Checkpoints,
  {
    /** The newest intact checkpoint. Every rank's first use in an attempt gives the same one. */
    readonly latest: Effect.Effect<Option.Option<Checkpoint>>
    /** Runs `write`, and returns once every writer has finished and the checkpoint is durable. */
    readonly save: <E, R>(
      options: SaveOptions,
      write: (folder: CheckpointFolder) => Effect.Effect<unknown, E, R>
    ) => Effect.Effect<void, E | CheckpointWriteError, R>
    /**
     * Whether to save and return, because the job is pre-empted or is to grow. Each rank's nth use gives the same
     * answer.
     */
    readonly shouldStop: Effect.Effect<boolean>
  }
>()("effect-regroup/Checkpoints") {}

/** Runs a loop whose state outlives the ranks. */
export class Snapshots extends Context.Service<
  Snapshots,
  {
    /**
     * Runs the steps from 0 to `count` - 1 that remain, and gives the last state. Every rank calls it, once. If the job
     * is asked to stop, it saves the state and interrupts the worker.
     */
    readonly steps: <A, RD, RE, E, R>(
      count: number,
      options: {
        readonly schema: Schema.Codec<A, unknown, RD, RE>
        /** The state before step 0. */
        readonly initial: NoInfer<A>
        /** Every rank has the same state. It is then held once on each node, and the job can go on at another size. */
        readonly replicated?: boolean | undefined
      },
      step: (state: A, step: number) => Effect.Effect<NoInfer<A>, E, R>
    ) => Effect.Effect<A, E, RD | RE | R>
  }
>()("effect-regroup/Snapshots") {}
