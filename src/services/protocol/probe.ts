import * as Schema from "effect/Schema"
import { Rank, Ranks } from "../../errors/fields.js"
import { Exception } from "./causes.js"

/** Asks a worker for its stack. A worker that reports its `Position` sends a full one first. */
const StackRequest = Schema.TaggedStruct("StackRequest", {})

/** The answer to `StackRequest`: the stack as a person would read it, the innermost frame last. */
const Stack = Schema.TaggedStruct("Stack", { text: Schema.String })

const Name = Schema.String.pipe(Schema.maxLength(200))

/** The group's members, if they are not all the ranks. */
const members = Schema.optional(Ranks)

const Direction = Schema.Literal("send", "recv")

/** The call that a rank is blocked in, in a communication library such as PyTorch's. Ranks are global. */
export const Wait = Schema.Union(
  Schema.TaggedStruct("Collective", {
    group: Name,
    ranks: members,
    operation: Name,
    number: Schema.NonNegativeInt,
    /** What every member must pass alike, such as `1024 x Float`. */
    size: Schema.optional(Name),
    /**
     * Where `number` was read. `recorder`: in the flight recorder, so it means the same on every member. `stack`: in
     * the group's counter, which may count sends and receives too. `guess`: as `stack`, and the rank may only be
     * computing.
     */
    source: Schema.Literal("recorder", "stack", "guess"),
    /** With `stack`: this backend's counter leaves sends and receives out. */
    exact: Schema.optional(Schema.Boolean)
  }),
  /** A call that all members must make, and that has no number, such as `init_process_group`. */
  Schema.TaggedStruct("Meeting", { operation: Name, ranks: members }),
  /** A send or a receive. Without `peer` or `peers`, any rank might end it. */
  Schema.TaggedStruct("Transfer", {
    operation: Schema.Union(Direction, Schema.Literal("wait")),
    peer: Schema.optional(Rank),
    /** The peers of a batch of transfers, some of which may have done their part. */
    peers: Schema.optional(Ranks),
    /** The transfer may only be waiting for its turn on a device, with the peer's part done. */
    queued: Schema.optional(Schema.Boolean),
    /** Counts the rank's transfers with this direction and peer in the group of all ranks, from 1. */
    number: Schema.optional(Schema.NonNegativeInt)
  })
)
export type Wait = typeof Wait.Type

const Counts = Schema.Array(Schema.Struct({ group: Name, count: Schema.NonNegativeInt }))

/** A rank's progress in its process groups. It replaces the last one, and is sent instead of `Alive` after a change. */
export const Position = Schema.TaggedStruct("Position", {
  /** The operations entered in each open group; `0` is the default one. Sends and receives may count too. */
  groups: Counts,
  /** Milliseconds since the rank last entered or left an operation, not counting time that it was suspended. */
  still: Schema.NonNegativeInt,
  /** How many samples the probe took since the last `Position`, and in how many the rank was waiting for others. */
  samples: Schema.NonNegativeInt,
  waited: Schema.NonNegativeInt,
  /** Present once the rank has been blocked for a heartbeat or a second, whichever is less. */
  waits: Schema.optional(Schema.Array(Wait)),
  /**
   * As `groups`, without sends and receives, where that is known. It is costly, so it comes only with `waits` or a
   * stack.
   */
  entered: Schema.optional(Counts),
  /**
   * The rank may be waiting for its device, and has not read NCCL's flight recorder. It does so on a `StackRequest`.
   */
  unread: Schema.optional(Schema.Boolean),
  /** The rank is about to read that recorder, which can block the whole process for as long as the rank waits. */
  reading: Schema.optional(Schema.Boolean),
  /** The threads beside the main one that made the calls in `waits`. */
  threads: Schema.optional(Schema.Array(Schema.Struct({ name: Name, stack: Schema.String }))),
  /** `closed`: the rank has destroyed its groups. `exiting`: it is ending with them open, so `groups` is final. */
  phase: Schema.optional(Schema.Literal("closed", "exiting")),
  /** With `phase`: how many collectives the rank entered in the group of all ranks, where that is known exactly. */
  total: Schema.optional(Schema.NonNegativeInt),
  /** With `phase`: all of its `queued` transfers in the group of all ranks, where that is known exactly. */
  transfers: Schema.optional(
    Schema.Array(Schema.Struct({ operation: Direction, peer: Rank, count: Schema.NonNegativeInt }))
  ),
  /** The exception in whose `except` or `finally` block the rank is. The rank may yet survive it. */
  handling: Schema.optional(Exception)
})
export type Position = typeof Position.Type

/** Part of the probe does not work, and the rank runs on without that part. */
const Degraded = Schema.TaggedStruct("Degraded", { reason: Schema.String })

/** The process is shutting down, and will send no more heartbeats. */
const Exiting = Schema.TaggedStruct("Exiting", {})

/** The rank is loading torch, whose libraries hold the GIL for seconds, or it has `done` so. */
const Loading = Schema.TaggedStruct("Loading", { done: Schema.Boolean })

/** A rank, or a child of it, is starting workers of its own. It needs no `Hello`. */
const Launching = Schema.TaggedStruct("Launching", {})

export const fromWorker = [Stack, Position, Degraded, Exiting, Loading, Launching] as const
export const toWorker = [StackRequest] as const
