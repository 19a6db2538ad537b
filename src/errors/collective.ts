import type * as Duration from "effect/Duration"
import * as Schema from "effect/Schema"
import { Millis, Rank, Ranks, Stacks } from "./fields.js"
import { formatDuration, formatLimit, formatRanks, ranksThat } from "./format.js"

const timeoutFields = {
  ranks: Ranks,
  missingRanks: Ranks,
  waitingRanks: Ranks,
  /** The call and its round: `all_reduce #412`. */
  operation: Schema.String,
  elapsed: Millis,
  timeout: Millis,
  /** What is known beyond who is missing: where they are, or a chain of waits. */
  hint: Schema.optional(Schema.String),
  /** The limit that ran out, where it is not Regroup's. */
  setting: Schema.optional(Schema.String),
  stacks: Stacks
}

export interface Lateness {
  readonly missingRanks: ReadonlyArray<number>
  readonly waitingRanks: ReadonlyArray<number>
  readonly operation: string
  readonly elapsed: Duration.DurationInput
  readonly hint?: string | undefined
}

/** Who is late for a collective, in the words of both the warning and the error. */
export const describeLateness = ({ elapsed, hint, missingRanks, operation, waitingRanks }: Lateness): string => {
  const text =
    missingRanks.length === 0
      ? `${ranksThat(waitingRanks, "has", "have")} been inside ${operation} for ${formatDuration(elapsed)}, and no rank is missing`
      : `${ranksThat(missingRanks, "has", "have")} not reached ${operation}, which ${formatRanks(waitingRanks)} entered ${formatDuration(elapsed)} ago`
  return hint === undefined ? text : `${text}; ${hint}`
}

const describeTimeout = (
  error: Lateness & { readonly timeout: Duration.Duration; readonly setting?: string | undefined }
) =>
  `${describeLateness(error)}. ${formatLimit(error.setting ?? "--collective-timeout (collectiveTimeout)", error.timeout)}`

/** Ranks did not join a collective in time. */
export class CollectiveTimeoutError extends Schema.TaggedError<CollectiveTimeoutError>()(
  "CollectiveTimeoutError",
  timeoutFields
) {
  override get message(): string {
    return describeTimeout(this)
  }
}

/** Ranks did not join a broadcast in time. */
export class BroadcastCollectiveTimeoutError extends Schema.TaggedError<BroadcastCollectiveTimeoutError>()(
  "BroadcastCollectiveTimeoutError",
  timeoutFields
) {
  override get message(): string {
    return describeTimeout(this)
  }
}

/** Ranks are in different operations of one round. The minority is blamed. */
export class CollectiveMismatchError extends Schema.TaggedError<CollectiveMismatchError>()("CollectiveMismatchError", {
  ranks: Ranks,
  round: Schema.NonNegativeInt,
  operations: Schema.Array(Schema.Struct({ rank: Rank, operation: Schema.String })),
  stacks: Stacks
}) {
  override get message(): string {
    const callers = new Map<string, Array<number>>()
    for (const { operation, rank } of this.operations) callers.set(operation, [...(callers.get(operation) ?? []), rank])
    const calls = [...callers]
      .sort(([, a], [, b]) => a.length - b.length)
      .map(([operation, ranks]) => `${formatRanks(ranks)} called ${operation}`)
    return `the ranks disagree on collective #${this.round}: ${calls.join(", while ")}`
  }
}

/** The group was destroyed under a waiter. It is always a casualty of something else. */
export class CollectiveAbortedError extends Schema.TaggedError<CollectiveAbortedError>()("CollectiveAbortedError", {
  ranks: Ranks,
  reason: Schema.String
}) {
  override get message(): string {
    return `the collective was aborted: ${this.reason}`
  }
}

/** A payload is too large, does not fit its Schema, or the call names a rank outside the group. */
export class CollectiveUsageError extends Schema.TaggedError<CollectiveUsageError>()("CollectiveUsageError", {
  ranks: Ranks,
  operation: Schema.String,
  reason: Schema.String,
  /** The limit in bytes, if the value was too large. A worker that fails of that is not restarted. */
  limit: Schema.optional(Schema.Int)
}) {
  override get message(): string {
    return `${formatRanks(this.ranks)} cannot call ${this.operation}: ${this.reason}`
  }
}

export const AnyCollectiveTimeoutError = Schema.Union(CollectiveTimeoutError, BroadcastCollectiveTimeoutError)
export type AnyCollectiveTimeoutError = typeof AnyCollectiveTimeoutError.Type
export const isCollectiveTimeoutError: (value: unknown) => value is AnyCollectiveTimeoutError =
  Schema.is(AnyCollectiveTimeoutError)

export const CollectiveError = Schema.Union(
  ...AnyCollectiveTimeoutError.members,
  CollectiveMismatchError,
  CollectiveAbortedError,
  CollectiveUsageError
)
export type CollectiveError = typeof CollectiveError.Type
export const isCollectiveError: (value: unknown) => value is CollectiveError = Schema.is(CollectiveError)
