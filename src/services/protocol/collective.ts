import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { CollectiveError, CollectiveUsageError } from "../../errors/collective.js"
import { Rank, Ranks } from "../../errors/fields.js"

/* Messages of Regroup's own collectives. A round is one collective call that all members of a group make. */

/** The most that one rank may put into a round, and that one round may gather, in bytes of encoded text. */
export const maxPayloadBytes = 16 * 1024 * 1024

/** The most bytes of typed arrays that one rank may put into a round, beside its text. */
export const maxArrayBytes = 1024 * 1024 * 1024

/** The size of a chunk of those arrays, in a small group. */
export const maxChunkBytes = 2 * 1024 * 1024

export const ReduceOp = Schema.Literal("sum", "product", "min", "max", "mean")
export type ReduceOp = typeof ReduceOp.Type

export const ElementType = Schema.Literal("f64", "f32", "i32", "u32", "i16", "u16", "i8", "u8")
export type ElementType = typeof ElementType.Type

/** What a rank asks of a round. All members must ask the same. Roots are global ranks. */
export const Operation = Schema.Union(
  Schema.TaggedStruct("barrier", {}),
  Schema.TaggedStruct("broadcast", { root: Rank }),
  Schema.TaggedStruct("allGather", {}),
  Schema.TaggedStruct("allReduce", { op: ReduceOp, type: ElementType, length: Schema.NonNegativeInt })
)
export type Operation = typeof Operation.Type

/** The most bytes that one member may put into a round. The members of an `allGather` share the limit. */
export const payloadLimit = (operation: Operation, members: number): number =>
  operation._tag === "allGather" ? Math.floor(maxPayloadBytes / members) : maxPayloadBytes

/** The name of the group of all ranks. It exists from the start. */
export const worldGroup = "world"

/** Makes this rank a member of a subgroup. All members must give the same ranks. */
const OpenGroup = Schema.TaggedStruct("OpenGroup", { group: Schema.String, ranks: Ranks })

/** This rank is done with the group. Rounds that still need it are aborted. */
const CloseGroup = Schema.TaggedStruct("CloseGroup", {
  group: Schema.String,
  /** It has lost its place in the order of calls. This is the cause, if other ranks fail for want of it. */
  error: Schema.optional(CollectiveUsageError)
})

/** The item of a concurrent `Effect.all` that makes a call, and how many items run at once. Nested ones have dots. */
const Branch = Schema.Struct({ item: Schema.String, of: Schema.String })
export type Branch = typeof Branch.Type

/**
 * Enters a group's round; each rank counts its rounds from 1. The payload is text that only the ranks read, except
 * for `allReduce`, where it is little-endian elements in base64.
 */
export const Join = Schema.TaggedStruct("Join", {
  group: Schema.String,
  round: Schema.Int,
  operation: Operation,
  payload: Schema.optional(Schema.String),
  /** The rank has arrays to give, in chunks, once the round is released. */
  chunked: Schema.optional(Schema.Boolean),
  /** How many calls like it the rank made earlier, and has yet to run. All members must give the same. */
  overtakes: Schema.optional(Schema.Int),
  /** It follows a like call that had finished, in a fiber that was then interrupted. All members must give the same. */
  again: Schema.optional(Schema.Boolean),
  /** Members that give the same `of` must give the same `item`. */
  branch: Schema.optional(Branch),
  /** The oldest round that the rank still waits for. If that one was aborted, so is this. */
  waitsFor: Schema.optional(Schema.Int)
})

/** Regroup's own sockets carry the bytes as they are. This form is for a transport that has only JSON. */
export const Bytes = Schema.transform(Schema.String, Schema.Uint8ArrayFromSelf, {
  strict: true,
  decode: (text) => Buffer.from(text, "base64"),
  encode: (bytes) => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString("base64")
})

const chunkFields = { group: Schema.String, round: Schema.Int, chunk: Schema.Int, bytes: Bytes }

/** After a round's release, each chunk of its arrays is matched as a round of its own. Chunks count from 1. */
export const JoinChunk = Schema.TaggedStruct("JoinChunk", {
  ...chunkFields,
  operation: Operation,
  /** The `serial` of the group's last chunk that the rank has read. The supervisor may use its memory again. */
  read: Schema.Int
})

/** The root's bytes, or the members' one after the other, or their reduction. */
export const ReleaseChunk = Schema.TaggedStruct("ReleaseChunk", { ...chunkFields, serial: Schema.Int })

/** Every member has joined. No payload for a barrier, one for each member for `allGather`, else one. */
export const Release = Schema.TaggedStruct("Release", {
  group: Schema.String,
  round: Schema.Int,
  payloads: Schema.Array(Schema.String)
})

/** The round cannot finish, and the attempt goes on. */
const Refuse = Schema.TaggedStruct("Refuse", { group: Schema.String, round: Schema.Int, error: CollectiveError })

const isOperation = Schema.is(Operation)

const inRound = (frame: unknown, tag: string): frame is Record<string, unknown> =>
  Predicate.isRecord(frame) &&
  frame._tag === tag &&
  typeof frame.group === "string" &&
  Number.isSafeInteger(frame.round)

/*
 * `Join` and `Release` are nearly all the traffic, and need no decoding from their JSON form. These guards accept only
 * what the schemas do, at a fraction of the cost; whatever they turn down still goes through the schemas.
 */

export const isPlainJoin = (frame: unknown): frame is typeof Join.Type =>
  inRound(frame, "Join") &&
  (frame.payload === undefined || typeof frame.payload === "string") &&
  (frame.chunked === undefined || typeof frame.chunked === "boolean") &&
  (frame.waitsFor === undefined || Number.isSafeInteger(frame.waitsFor)) &&
  frame.overtakes === undefined &&
  frame.again === undefined &&
  frame.branch === undefined &&
  (Predicate.isTagged(frame.operation, "barrier") || isOperation(frame.operation))

export const isPlainRelease = (frame: unknown): frame is typeof Release.Type =>
  inRound(frame, "Release") && Array.isArray(frame.payloads) && frame.payloads.every(Predicate.isString)

const isChunk = (frame: unknown, tag: string): frame is Record<string, unknown> =>
  inRound(frame, tag) && Number.isSafeInteger(frame.chunk) && frame.bytes instanceof Uint8Array

export const isJoinChunk = (frame: unknown): frame is typeof JoinChunk.Type =>
  isChunk(frame, "JoinChunk") && Number.isSafeInteger(frame.read) && isOperation(frame.operation)

export const isReleaseChunk = (frame: unknown): frame is typeof ReleaseChunk.Type =>
  isChunk(frame, "ReleaseChunk") && Number.isSafeInteger(frame.serial)

export const fromWorker = [OpenGroup, CloseGroup, Join, JoinChunk] as const
export const toWorker = [Release, ReleaseChunk, Refuse] as const
