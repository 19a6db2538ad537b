import * as Schema from "effect/Schema"
import { AnyValue, Millis, Ranks, Stacks } from "./fields.js"
import { formatDuration, formatLimit, formatRanks, ranksThat } from "./format.js"
import { framesOf, stackOf } from "./frames.js"

const withHint = (text: string, hint: string | undefined) => (hint === undefined ? text : `${text} (${hint})`)

/** User code raised, failed, died with a defect or called `regroup.fail`. */
export class UserExceptionWithTraceback extends Schema.TaggedError<UserExceptionWithTraceback>()(
  "UserExceptionWithTraceback",
  {
    ranks: Ranks,
    host: Schema.String,
    /** The exception in one line: `ValueError: bad batch`. */
    summary: Schema.String,
    traceback: Schema.String,
    /** The original value. */
    error: Schema.optional(AnyValue),
    /** Whether `error` came through the error channel of a worker Effect, and so has its error type. */
    expected: Schema.optional(Schema.Boolean),
    /** The worker's exit code, where it is known. */
    exitCode: Schema.optional(Schema.Int),
    /** What the evidence points to, such as memory or hardware. */
    hint: Schema.optional(Schema.String),
    /** The user's own line, where the traceback does not end with it: `at data.py:41, read, in thread Prefetcher`. */
    place: Schema.optional(Schema.String)
  }
) {
  override stack?: string = stackOf(this, framesOf(this.traceback))

  override get message(): string {
    const failed = `${formatRanks(this.ranks)} on ${this.host} failed with ${this.summary}`
    return withHint(withHint(failed, this.hint), this.place)
  }
}

/** A signal, a non-zero exit with no traceback, or leaving while others still need the rank. */
export class WorkerExitedError extends Schema.TaggedError<WorkerExitedError>()("WorkerExitedError", {
  ranks: Ranks,
  host: Schema.String,
  /** Null after a signal, and for a rank that left its group but had not exited yet. */
  code: Schema.NullOr(Schema.Int),
  signal: Schema.NullOr(Schema.String),
  lastOutput: Schema.String,
  /** Where the rank was, if it left a stack behind, as after a segfault. `stack` is taken by `Error` itself. */
  lastStack: Schema.optional(Schema.String),
  /** What the evidence points to, such as memory, or the operation that needed the rank. */
  hint: Schema.optional(Schema.String)
}) {
  override stack?: string = stackOf(this, this.lastStack ?? "")

  override get message(): string {
    const who = `${formatRanks(this.ranks)} on ${this.host}`
    if (this.signal !== null) return withHint(`${who} died of ${this.signal}`, this.hint)
    if (this.code !== null && this.code !== 0) return withHint(`${who} exited with code ${this.code}`, this.hint)
    const left = this.code === 0 ? "exited with code 0" : "left the group"
    return withHint(`${who} ${left} while other ranks still needed it`, this.hint)
  }
}

const silences = {
  liveness: { what: "no sign of life", setting: "--health-check-timeout (healthCheckTimeout)" },
  progress: { what: "no progress", setting: "--progress-timeout (progressTimeout)" },
  output: { what: "no output", setting: "--output-timeout (outputTimeout)" }
}

/** No sign of life, of progress or of output in time. */
export class WorkerHealthCheckTimeoutError extends Schema.TaggedError<WorkerHealthCheckTimeoutError>()(
  "WorkerHealthCheckTimeoutError",
  {
    ranks: Ranks,
    check: Schema.Literal("liveness", "progress", "output"),
    elapsed: Millis,
    timeout: Millis,
    /** What is known of the silent rank: that it is stopped, or where it is. */
    hint: Schema.optional(Schema.String),
    stacks: Stacks
  }
) {
  override get message(): string {
    const { what, setting } = silences[this.check]
    const silence = `${ranksThat(this.ranks, "has", "have")} shown ${what} for ${formatDuration(this.elapsed)}`
    return `${withHint(silence, this.hint)}. ${formatLimit(setting, this.timeout)}`
  }
}

/** A health check answered with a failure. */
export class WorkerHealthCheckFailedError extends Schema.TaggedError<WorkerHealthCheckFailedError>()(
  "WorkerHealthCheckFailedError",
  { ranks: Ranks, host: Schema.String, check: Schema.String, failure: Schema.String }
) {
  override get message(): string {
    const where = this.ranks.length === 0 ? this.host : `${formatRanks(this.ranks)} on ${this.host}`
    return `the check "${this.check}" failed for ${where}: ${this.failure}`
  }
}

/** A declared section ran past its own deadline. */
export class SectionTimeoutError extends Schema.TaggedError<SectionTimeoutError>()("SectionTimeoutError", {
  ranks: Ranks,
  section: Schema.String,
  elapsed: Millis,
  timeout: Millis,
  stacks: Stacks
}) {
  override get message(): string {
    const who = ranksThat(this.ranks, "has", "have")
    const limit = formatLimit("the section's timeout", this.timeout)
    return `${who} been in the section "${this.section}" for ${formatDuration(this.elapsed)}. ${limit}`
  }
}

const startupSettings = { startup: "--startup-timeout (startupTimeout)", init: "--init-timeout (initTimeout)" }

/** Not all ranks or nodes were ready in time. */
export class WorkerGroupStartupTimeoutError extends Schema.TaggedError<WorkerGroupStartupTimeoutError>()(
  "WorkerGroupStartupTimeoutError",
  {
    ranks: Ranks,
    /** `init` is the wait inside `init_process_group`. */
    phase: Schema.Literal("startup", "init"),
    numWorkers: Schema.NonNegativeInt,
    /** Who is missing, in words. */
    missing: Schema.String,
    likelyCauses: Schema.Array(Schema.String),
    timeout: Millis,
    /** The limit that ran out, where it is not Regroup's. */
    setting: Schema.optional(Schema.String),
    stacks: Stacks
  }
) {
  override get message(): string {
    const causes = this.likelyCauses.length === 0 ? "" : ` Likely causes: ${this.likelyCauses.join("; ")}.`
    const limit = formatLimit(this.setting ?? startupSettings[this.phase], this.timeout)
    return `the group did not start: ${this.missing}. ${limit}${causes}`
  }
}

/** A worker could not be started. */
export class WorkerGroupStartupFailedError extends Schema.TaggedError<WorkerGroupStartupFailedError>()(
  "WorkerGroupStartupFailedError",
  { ranks: Ranks, cause: Schema.String }
) {
  override get message(): string {
    return `${this.ranks.length === 0 ? "the workers" : formatRanks(this.ranks)} could not be started: ${this.cause}`
  }
}

export const HealthCheckError = Schema.Union(WorkerHealthCheckTimeoutError, WorkerHealthCheckFailedError)
export type HealthCheckError = typeof HealthCheckError.Type
export const isHealthCheckError: (value: unknown) => value is HealthCheckError = Schema.is(HealthCheckError)

export const StartupError = Schema.Union(WorkerGroupStartupTimeoutError, WorkerGroupStartupFailedError)
export type StartupError = typeof StartupError.Type
export const isStartupError: (value: unknown) => value is StartupError = Schema.is(StartupError)
