import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { AnyValue, Millis, Rank } from "../../errors/fields.js"
import { JobError } from "../../errors/job.js"
import { Telemetry } from "./telemetry.js"

/** A worker's first message on a connection. */
const Hello = Schema.TaggedStruct("Hello", {
  version: Schema.Int,
  rank: Rank,
  /** Absent for a fiber. */
  pid: Schema.optional(Schema.Int),
  /** `python`, `effect`, or another client's own name. */
  client: Schema.String,
  /** The versions of the Python package that the rank runs, and of another copy that its Python has. */
  package: Schema.optional(Schema.Struct({ running: Schema.String, installed: Schema.optional(Schema.String) }))
})

/** The answer to `Hello`. */
const Welcome = Schema.TaggedStruct("Welcome", {
  worldSize: Schema.Int,
  /** How often to send `Alive`; null if the worker need not. */
  heartbeat: Schema.NullOr(Millis),
  /**
   * How many rounds of the world group the rank's earlier processes joined, if it is a shell script that runs several.
   */
  rounds: Schema.optional(Schema.NonNegativeInt),
  telemetry: Schema.optional(Telemetry)
})

/** The job has another size now. Only a rank that runs on, under one-for-one recovery, is told. */
const WorldResized = Schema.TaggedStruct("WorldResized", { worldSize: Schema.Int })

/** The rank has started. An unchanged PyTorch script is ready once it has reached its first collective. */
const Ready = Schema.TaggedStruct("Ready", {})

/** A heartbeat. Any other message counts as one too. */
const Alive = Schema.TaggedStruct("Alive", {})

/** Whether a frame is that and its attempt, and nothing more. */
export const isPlainAlive = (frame: unknown): frame is typeof Alive.Type =>
  Predicate.isTagged(frame, "Alive") && Object.keys(frame).length === 2

/** JSON has no NaN or infinity, so they travel as text. */
const MetricValue = Schema.Union(
  Schema.JsonNumber,
  Schema.transform(Schema.Literal("NaN", "Infinity", "-Infinity"), Schema.Number, {
    decode: Number,
    encode: (value) => (Number.isNaN(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity")
  })
)
export const Metrics = Schema.Record({ key: Schema.String, value: MetricValue })
export type Metrics = typeof Metrics.Type

/** A sign of progress. */
const Report = Schema.TaggedStruct("Report", { step: Schema.optional(Schema.JsonNumber), metrics: Metrics })

/** A declared slow phase. While it lasts, its own timeout replaces the other deadlines for this rank. */
const EnterSection = Schema.TaggedStruct("EnterSection", {
  id: Schema.Int,
  name: Schema.String,
  timeout: Schema.NullOr(Millis)
})
const LeaveSection = Schema.TaggedStruct("LeaveSection", { id: Schema.Int })

/** The worker's function has returned. A process has finished only once it has also exited with 0. */
const Done = Schema.TaggedStruct("Done", {
  // `undefined` comes first, or a relay between nodes would turn it into null.
  result: Schema.optional(Schema.Union(Schema.Undefined, AnyValue))
})

/** The rank's result so far, for a worker that cannot tell when its work returns. The last one counts. */
const Result = Schema.TaggedStruct("Result", { result: AnyValue })

/** Ends the attempt with this error, unless another cause came first. */
const Fail = Schema.TaggedStruct("Fail", { error: JobError, retry: Schema.Boolean })

/**
 * An uncaught exception is ending the process `pid`. That proves the rank's failure only if the process is the rank
 * itself: a shell wrapper may carry on.
 */
const Raised = Schema.TaggedStruct("Raised", {
  pid: Schema.Int,
  summary: Schema.String,
  traceback: Schema.String
})

/** The attempt is over. It is sent before any signal, so that a worker can tell a teardown from a pre-emption. */
const Teardown = Schema.TaggedStruct("Teardown", { reason: Schema.String })

export const fromWorker = [Hello, Ready, Alive, Report, EnterSection, LeaveSection, Result, Done, Fail, Raised] as const
export const toWorker = [Welcome, WorldResized, Teardown] as const
