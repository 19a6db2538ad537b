import * as Schema from "effect/Schema"
import { Rank, Ranks } from "../../errors/fields.js"

/** Asks a worker where it is. One that reports its `Position` sends a full one first. */
export const StackRequest = Schema.TaggedStruct("StackRequest", {})

/** The answer to `StackRequest`: the stack as a person would read it, the innermost frame last. */
export const Stack = Schema.TaggedStruct("Stack", { text: Schema.String })

const Name = Schema.String.pipe(Schema.maxLength(200))

/** The members, where they are not all the ranks. */
const members = Schema.optional(Ranks)

const Direction = Schema.Literal("send", "recv")

/** What a rank is blocked in, in an engine of its own such as PyTorch's. Ranks are global. */
export const Wait = Schema.Union(
  Schema.TaggedStruct("Collective", {
    group: Name,
    ranks: members,
    operation: Name,
    number: Schema.NonNegativeInt,
    /** What every member must pass alike, such as `1024 x Float`. */
    size: Schema.optional(Name),
    /**
     * `recorder`: `number` means the same on every member. `stack`: it may count sends and receives too.
     * `guess`: as `stack`, and the rank may only be computing.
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
    /** Those of a batch, of which some may have done their part. */
    peers: Schema.optional(Ranks),
    /** It may only be waiting for its turn on a device, with the peer's part done. */
    queued: Schema.optional(Schema.Boolean),
    /** Its place among the rank's transfers of this direction and peer in the group of all ranks, from 1. */
    number: Schema.optional(Schema.NonNegativeInt)
  })
)
export type Wait = typeof Wait.Type

const Counts = Schema.Array(Schema.Struct({ group: Name, count: Schema.NonNegativeInt }))

/** A rank's place in its process groups. Each replaces the last. It is sent in place of `Alive` after any change. */
export const Position = Schema.TaggedStruct("Position", {
  /** The operations entered in each open group; `0` is the default one. Sends and receives may count too. */
  groups: Counts,
  /** For how many milliseconds the rank has neither entered nor left an operation, less any that it was suspended. */
  still: Schema.NonNegativeInt,
  /** How often the rank was looked at since its last `Position`, and how often it was then waiting for others. */
  samples: Schema.NonNegativeInt,
  waited: Schema.NonNegativeInt,
  /** Present once the rank has been blocked for a heartbeat or a second, whichever is less. */
  waits: Schema.optional(Schema.Array(Wait)),
  /** The collectives alone, for the groups in which they can be counted. It is dear, so it comes with `waits` or a stack. */
  entered: Schema.optional(Counts),
  /** The rank may be waiting for its device, and has not read the device's record. It does so on a `StackRequest`. */
  unread: Schema.optional(Schema.Boolean),
  /** The rank is about to read that record, which can silence it for as long as it waits. */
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
  /** The exception in whose `except` or `finally` block the rank is. It may yet survive it. */
  handling: Schema.optional(Schema.Struct({ summary: Schema.String, traceback: Schema.String }))
})
export type Position = typeof Position.Type

/** Part of the probe does not work, and the rank runs on without that part. */
export const Degraded = Schema.TaggedStruct("Degraded", { reason: Schema.String })

/** The process is shutting down, and can give no more signs of life. */
export const Exiting = Schema.TaggedStruct("Exiting", {})

export const fromWorker = [Stack, Position, Degraded, Exiting] as const
export const toWorker = [StackRequest] as const
