import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import type * as Stream from "effect/Stream"
import { Rank, Ranks } from "../errors/fields.js"
import { JobError } from "../errors/job.js"
import { NodeShare, SharedStack, Verdict } from "./Attempt.js"
import { Metrics } from "./protocol/lifecycle.js"

const attempt = Schema.NonNegativeInt
/** Set where launches share a journal, and another of them is running. */
const concurrent = Schema.optional(Schema.Boolean)
/** Set on all of a job's nodes but the one that tells the outside of this event. */
const echo = Schema.optional(Schema.Boolean)
const checkpoint = { attempt, step: Schema.Number, path: Schema.String }

/** The progress of the ranks `first` to `last`. */
export const ProgressRow = Schema.Struct({
  first: Rank,
  last: Rank,
  state: Schema.Literal("running", "waiting", "section", "finished", "exited"),
  step: Schema.optional(Schema.Number),
  /** How many collectives of the whole group they have entered, and the last one's name where it is known. */
  collective: Schema.optional(Schema.Int),
  operation: Schema.optional(Schema.String),
  /** Milliseconds since they last reported or entered a collective. */
  age: Schema.optional(Schema.Number),
  /** Set if the ranks differ. The figures are then those of the one furthest behind. */
  mixed: Schema.optional(Schema.Boolean)
})
export type ProgressRow = typeof ProgressRow.Type

/** Everything that happens to a job. The console, `result.json` and every other view derive from these. */
export const JobEvent = Schema.Union(
  Schema.TaggedStruct("JobStarted", {
    runId: Schema.String,
    /** The program and its arguments, without any value that could be a secret. */
    command: Schema.optional(Schema.String),
    /** The job's id in Slurm, or its pod's name in Kubernetes. */
    schedulerId: Schema.optional(Schema.String)
  }),
  /** The nodes have agreed on an attempt; its devices are checked and its workers started next. */
  Schema.TaggedStruct("AttemptStarted", { attempt, worldSize: Schema.Int, nodes: Schema.Array(NodeShare), concurrent }),
  Schema.TaggedStruct("RankStarted", {
    attempt,
    rank: Rank,
    pid: Schema.optional(Schema.Int),
    warm: Schema.Boolean
  }),
  /** Every rank has said that it is ready. */
  Schema.TaggedStruct("AttemptReady", { attempt }),
  Schema.TaggedStruct("Reported", { attempt, rank: Rank, step: Schema.optional(Schema.Number), metrics: Metrics }),
  /** Where every rank is: every few seconds while any moves, and just before the verdict. */
  Schema.TaggedStruct("Progress", { attempt, ranks: Schema.Array(ProgressRow) }),
  /** The ranks that the others now keep waiting for, the worst first, with the share of time that this takes. */
  Schema.TaggedStruct("Stragglers", {
    attempt,
    stragglers: Schema.Array(Schema.Struct({ rank: Rank, share: Schema.Number }))
  }),
  /** The resident memory of each rank's largest process, in rank order. It is null before the first reading. */
  Schema.TaggedStruct("Memory", { attempt, megabytes: Schema.Array(Schema.NullOr(Schema.Number)) }),
  /** A reported loss has stayed not finite, or was so at the attempt's end. */
  Schema.TaggedStruct("LossDiverged", { attempt, rank: Rank, summary: Schema.String }),
  Schema.TaggedStruct("LossRecovered", { attempt }),
  /** A rank reported a failure: the cause, a casualty, or one that came too late to matter. */
  Schema.TaggedStruct("RankFailed", { attempt, rank: Rank, host: Schema.String, summary: Schema.String }),
  /** Every writer has finished and the data is synced. `millis` runs from the first writer's entry to the commit. */
  Schema.TaggedStruct("CheckpointCommitted", {
    ...checkpoint,
    metrics: Metrics,
    bytes: Schema.Number,
    millis: Schema.Number
  }),
  Schema.TaggedStruct("CheckpointResumed", checkpoint),
  /** The ranks went on from a snapshot in memory. One on disk is a checkpoint. */
  Schema.TaggedStruct("SnapshotResumed", { attempt, step: Schema.Number }),
  /** A damaged checkpoint was not resumed from. It is not deleted. */
  Schema.TaggedStruct("CheckpointSkipped", { ...checkpoint, reason: Schema.String }),
  /** Too many attempts in a row failed after resuming from this checkpoint, or it `diverged`, so it was moved to `path`. */
  Schema.TaggedStruct("CheckpointSetAside", {
    ...checkpoint,
    failures: Schema.Int,
    diverged: Schema.optional(Schema.Boolean)
  }),
  /** The attempt has its verdict, without the ranks' results. Teardown follows. */
  Schema.TaggedStruct("AttemptDecided", { attempt, verdict: Verdict, echo }),
  /** Teardown is over. */
  Schema.TaggedStruct("AttemptEnded", { attempt }),
  /** A message for the user. `topic` is a stable word for programs, such as `hang` or `disk`. */
  Schema.TaggedStruct("Notice", {
    level: Schema.Literal("info", "warning"),
    topic: Schema.String,
    message: Schema.String,
    attempt: Schema.optional(attempt),
    ranks: Schema.optional(Ranks),
    stacks: Schema.optional(Schema.Array(SharedStack))
  }),
  Schema.TaggedStruct("JobEnded", {
    status: Schema.Literal("succeeded", "failed", "interrupted"),
    error: Schema.optional(JobError),
    /** Why the command refused its input, once it had opened the run folder. */
    refusal: Schema.optional(Schema.String),
    concurrent,
    echo
  })
)
export type JobEvent = typeof JobEvent.Type

/** An event, and when this node recorded it, in milliseconds since the epoch. */
export type JournalEntry = JobEvent & { readonly at: number }

/** The job's record. It outlives the attempts. */
export class Journal extends Context.Tag("effect-regroup/Journal")<
  Journal,
  {
    readonly runId: string
    /** The number of this job's first attempt: above 0 when it resumes an earlier run. */
    readonly firstAttempt: number
    /** The last checkpoint of the earlier jobs of a run that is resumed. */
    readonly lastCheckpoint?: { readonly path: string; readonly step: number } | undefined
    /** The number of ranks in their last attempt. */
    readonly lastWorldSize?: number | undefined
    /** Never fails: a journal that cannot write warns, and the job goes on. */
    readonly record: (event: JobEvent) => Effect.Effect<void>
    /** The latest entries, then each new one. A slow reader loses old `Reported`, `Progress` and `Memory` entries only. */
    readonly events: Stream.Stream<JournalEntry>
  }
>() {}
