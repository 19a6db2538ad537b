import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { Bytes } from "./collective.js"
import { Metrics } from "./lifecycle.js"

/*
 * A snapshot is a set of parts, which the supervisor holds but does not read. Each rank has a part of its own. What all
 * ranks have alike is cut into slices, one for each rank of a node, so that every node has all of it.
 */

const count = Schema.NonNegativeInt

export const ownPart = (rank: number): string => `rank-${rank}.bin`
export const sharedPart = ({ index, of }: Slice): string => `shared-${index}-of-${of}.bin`

/** The rank whose own part this is. */
export const ownerOf = (name: string): number | undefined => {
  const [, rank] = /^rank-(\d+)\.bin$/.exec(name) ?? []
  return rank === undefined ? undefined : Number(rank)
}

export const sliceOf = (name: string): Slice | undefined => {
  const [, index, of] = /^shared-(\d+)-of-(\d+)\.bin$/.exec(name) ?? []
  return index === undefined ? undefined : { index: Number(index), of: Number(of) }
}

const Slice = Schema.Struct({ index: count, of: count })
export type Slice = typeof Slice.Type

/** It becomes a file's name. */
const name = Schema.String.pipe(Schema.filter((text) => (ownerOf(text) ?? sliceOf(text)) !== undefined))

/** A process's open file, as `/proc` shows it. The inode proves that the path leads there in this PID namespace too. */
export const Descriptor = Schema.Struct({ pid: count, fd: count, inode: Schema.String })
export type Descriptor = typeof Descriptor.Type

export const Part = Schema.Struct({ name, size: count })
export type Part = typeof Part.Type

/** Without `source`, the bytes have come in chunks, or were not copied at all. */
export const WrittenPart = Schema.Struct({
  ...Part.fields,
  source: Schema.optional(Schema.Struct({ ...Descriptor.fields, offset: count }))
})
export type WrittenPart = typeof WrittenPart.Type

/** Without `file`, the rank asks for the bytes in chunks. */
export const ReadablePart = Schema.Struct({
  ...Part.fields,
  file: Schema.optional(Schema.Struct({ path: Schema.String, offset: count }))
})
export type ReadablePart = typeof ReadablePart.Type

/**
 * Asks where to resume. It is answered once every rank has asked. `scratch` is an empty file of the rank's, for parts
 * that the supervisor does not hold in a file. `obstacle` says why the rank can share no memory with the supervisor.
 */
export const FindSnapshot = Schema.TaggedStruct("FindSnapshot", {
  scratch: Schema.optional(Descriptor),
  obstacle: Schema.optional(Schema.String)
})

/** At the snapshot's own world size, a rank gets its own part and the slices. At another, it gets every part. */
export const FoundSnapshot = Schema.Struct({
  step: count,
  worldSize: count,
  inMemory: Schema.Boolean,
  parts: Schema.Array(ReadablePart)
})
export type FoundSnapshot = typeof FoundSnapshot.Type

const SnapshotFound = Schema.TaggedStruct("SnapshotFound", {
  snapshot: Schema.NullOr(FoundSnapshot),
  witness: Schema.optional(Schema.String)
})

const ReadSnapshotChunk = Schema.TaggedStruct("ReadSnapshotChunk", { name, offset: count })
const SnapshotChunk = Schema.TaggedStruct("SnapshotChunk", { bytes: Bytes })

/** The rank has read all that it needs, and begins at `step`. It waits for the first plan. */
export const BeginSteps = Schema.TaggedStruct("BeginSteps", { step: count })

/** The snapshot does not fit this job, which then ends. */
const RefuseSnapshot = Schema.TaggedStruct("RefuseSnapshot", { reason: Schema.String, remedy: Schema.String })

/**
 * Orders one snapshot, at the first step from `step` on at which the state is whole. The rank may then run `gap` steps
 * before it must have the next plan, whose step is no earlier. So all ranks take each at one step, with no collective.
 * With `nowhere`, the rank only measures its parts. The buffers of the snapshots in `kept` must stay as they are.
 */
export const SnapshotPlan = Schema.TaggedStruct("SnapshotPlan", {
  serial: count,
  step: count,
  gap: count,
  to: Schema.Literal("memory", "disk", "nowhere"),
  slice: Slice,
  /** Off once the ranks have been found to differ in their shared state. Each then counts all of it as its own. */
  sharing: Schema.Boolean,
  kept: Schema.Array(count),
  /** The path of a buffer of an earlier attempt, which the rank may use in place of a new one. */
  spare: Schema.optional(Schema.String)
})
export type SnapshotPlan = typeof SnapshotPlan.Type

/** Adds to a part. The rank sends the next once it has `SnapshotChunkStored`. */
const StoreSnapshotChunk = Schema.TaggedStruct("StoreSnapshotChunk", { serial: count, name, bytes: Bytes })
const SnapshotChunkStored = Schema.TaggedStruct("SnapshotChunkStored", {})

/** Times are in milliseconds. */
export const SnapshotTaken = Schema.TaggedStruct("SnapshotTaken", {
  serial: count,
  step: count,
  parts: Schema.Array(WrittenPart),
  /** Ranks that differ in this do not have the same shared state. */
  fingerprint: Schema.String,
  metrics: Metrics,
  /** What the snapshot took from training. It is left out for a copy into new memory, which is not typical. */
  cost: Schema.optional(Schema.JsonNumber),
  /** How long the rank waited for the plan. */
  waited: Schema.JsonNumber,
  /** The mean time of the steps since the last snapshot, if there were any. */
  stepTime: Schema.optional(Schema.JsonNumber),
  /** The rank makes no more steps, and waits until the snapshot is on disk. */
  last: Schema.Boolean,
  /** The state changed during the copy. */
  torn: Schema.optional(Schema.Boolean),
  /** Why the parts could not be written. */
  failure: Schema.optional(Schema.String)
})
export type SnapshotTaken = typeof SnapshotTaken.Type

/** The rank can go no further without this plan. */
const AwaitSnapshotPlan = Schema.TaggedStruct("AwaitSnapshotPlan", { serial: count })

/** The rank has left its loop, so no later snapshot can be whole. */
const LeaveSteps = Schema.TaggedStruct("LeaveSteps", {})

/** No more plans will come. */
const SnapshotsOver = Schema.TaggedStruct("SnapshotsOver", {})

/** For the user: why a script is not snapshotted, or will not resume exactly. */
const SnapshotWarning = Schema.TaggedStruct("SnapshotWarning", { message: Schema.String })

const isChunk = <A extends { readonly _tag: string }, I>(tag: A["_tag"], schema: Schema.Schema<A, I>) => {
  const fits = Schema.is(schema)
  return (frame: unknown): frame is A => Predicate.isTagged(frame, tag) && fits(frame)
}
export const isStoreSnapshotChunk = isChunk("StoreSnapshotChunk", StoreSnapshotChunk)
export const isSnapshotChunk = isChunk("SnapshotChunk", SnapshotChunk)

export const fromWorker = [
  FindSnapshot,
  ReadSnapshotChunk,
  BeginSteps,
  RefuseSnapshot,
  StoreSnapshotChunk,
  SnapshotTaken,
  AwaitSnapshotPlan,
  LeaveSteps,
  SnapshotWarning
] as const
export const toWorker = [SnapshotFound, SnapshotChunk, SnapshotPlan, SnapshotChunkStored, SnapshotsOver] as const
