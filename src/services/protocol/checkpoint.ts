import * as Schema from "effect/Schema"
import { CheckpointWriteError } from "../../errors/checkpoint.js"
import { Ranks } from "../../errors/fields.js"
import { Metrics } from "./lifecycle.js"

/** A request's id, chosen by the worker. The answer repeats it. */
const id = Schema.Int

/**
 * Tests that the checkpoint folder is shared: the path of a file that the leading node has just made, sent to ranks on
 * other nodes. A rank that cannot see the file sends `FolderUnseen`, and waits for the teardown.
 */
const witness = Schema.optional(Schema.String)

export const CheckpointInfo = Schema.Struct({
  path: Schema.String,
  step: Schema.NonNegativeInt,
  metrics: Metrics,
  /** How many ranks the job had when it saved this, where that is known. */
  worldSize: Schema.optional(Schema.NonNegativeInt)
})
export type CheckpointInfo = typeof CheckpointInfo.Type

/** Asks for the newest intact checkpoint. Every rank's first request in an attempt gets the same answer. */
const FindCheckpoint = Schema.TaggedStruct("FindCheckpoint", { id })
const CheckpointFound = Schema.TaggedStruct("CheckpointFound", {
  id,
  checkpoint: Schema.NullOr(CheckpointInfo),
  witness
})

const FolderUnseen = Schema.TaggedStruct("FolderUnseen", {})

/** Enters a save. Without `writers`, every rank writes. It is answered without waiting for the other writers. */
export const BeginSave = Schema.TaggedStruct("BeginSave", {
  id,
  step: Schema.NonNegativeInt,
  metrics: Metrics,
  writers: Schema.optional(Ranks),
  /** The files are the parts of a snapshot. */
  snapshot: Schema.optional(Schema.Literal(true))
})
const SaveOpened = Schema.TaggedStruct("SaveOpened", { id, path: Schema.String, witness })

/** The writer has closed its files. */
const EndSave = Schema.TaggedStruct("EndSave", { id })

/** The writer failed. There is no answer, and the save will not commit. */
const AbandonSave = Schema.TaggedStruct("AbandonSave", { id, reason: Schema.String })

/**
 * Only a node can flush its own cache. So once all writers have ended, one writer on each node but the leading one gets
 * this, syncs the folder's files, and sends `EndSave` again.
 */
const SyncSave = Schema.TaggedStruct("SyncSave", { id })

const SaveCommitted = Schema.TaggedStruct("SaveCommitted", { id, checkpoint: CheckpointInfo })

/** The save did not commit, and the attempt goes on. */
const SaveFailed = Schema.TaggedStruct("SaveFailed", { id, error: CheckpointWriteError })

/** The job has committed this checkpoint, or resumed from it. It is for the rank's node, and reaches no worker. */
const CheckpointReached = Schema.TaggedStruct("CheckpointReached", { path: Schema.String, step: Schema.Number })

export const fromWorker = [FindCheckpoint, FolderUnseen, BeginSave, EndSave, AbandonSave] as const
export const toWorker = [CheckpointFound, SaveOpened, SyncSave, SaveCommitted, SaveFailed, CheckpointReached] as const
