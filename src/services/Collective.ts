import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type * as Schema from "effect/Schema"
import type { CollectiveError, CollectiveUsageError } from "../errors/collective.js"
import type { JobError } from "../errors/job.js"
import type { ReduceOp } from "./protocol/collective.js"

export type NumericArray =
  Float64Array | Float32Array | Int32Array | Uint32Array | Int16Array | Uint16Array | Int8Array | Uint8Array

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
  readonly broadcast: <A, I, R>(
    schema: Schema.Schema<A, I, R>,
    value: NoInfer<A> | undefined,
    options?: { readonly root?: number | undefined }
  ) => Effect.Effect<A, CollectiveError, R>
  /** Gives every member the values of all, in rank order. */
  readonly allGather: <A, I, R>(
    schema: Schema.Schema<A, I, R>,
    value: NoInfer<A>
  ) => Effect.Effect<ReadonlyArray<A>, CollectiveError, R>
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

/**
 * This worker's rank, and the collectives of the group of all ranks.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { Collective, launch } from "effect-regroup"
 *
 * const worker = Effect.flatMap(Collective, (group) => group.allReduce(group.rank, "mean"))
 * console.log(await Effect.runPromise(launch(worker, { worldSize: 2 }))) // prints: [ 0.5, 0.5 ]
 * ```
 */
export class Collective extends Context.Tag("effect-regroup/Collective")<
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
>() {}
