import * as Schema from "effect/Schema"

/*
 * How ranks agree on the call of `should_stop` at which they all stop. Each rank counts its own calls, and after the
 * first it sends nothing until a stop is pending. `SigtermTrapped`, `Activity` and `Finalizing` tell a teardown which
 * processes are worth waiting for.
 */

/** Sent by the rank's first call of `should_stop`, which waits for a `StopPlan`. */
const WatchStop = Schema.TaggedStruct("WatchStop", {})

/** A stop is pending. The rank answers `StopCount` at once, and blocks in `should_stop` until the next `StopPlan`. */
const StopPoll = Schema.TaggedStruct("StopPoll", {})

/** How many calls of `should_stop` have returned on this rank. */
const StopCount = Schema.TaggedStruct("StopCount", { calls: Schema.NonNegativeInt })

/** The first call of `should_stop` that returns true, counting from 1. With null, every call returns false. */
const StopPlan = Schema.TaggedStruct("StopPlan", { call: Schema.NullOr(Schema.Int) })

/** `should_stop` has returned true on this rank, so a normal exit no longer means that the work is done. */
const Stopping = Schema.TaggedStruct("Stopping", {})

/** The rank got a signal from outside the job, and is still running. The whole job should stop. */
const Signalled = Schema.TaggedStruct("Signalled", { signal: Schema.String })

/**
 * The process `pid` now catches SIGTERM, in order to send `Signalled`. With `fatal`, the signal would otherwise have
 * ended it at once, so a teardown kills it outright: a handler cannot run while the process is stuck in a collective.
 */
const SigtermTrapped = Schema.TaggedStruct("SigtermTrapped", { pid: Schema.Int, fatal: Schema.Boolean })

/** Asks a Python process that catches SIGTERM what it is doing: just before a teardown's signal, and then repeatedly. */
const ActivityRequest = Schema.TaggedStruct("ActivityRequest", {})

export const Activity = Schema.TaggedStruct("Activity", {
  /**
   * The kind of SIGTERM handler. A `native` one does not show in stacks. An `inert` one is a framework's, and saves
   * nothing.
   */
  handler: Schema.Literal("python", "native", "inert"),
  /**
   * - `waiting`: it waits for other ranks.
   * - `loading`: it waits for a batch.
   * - `joining`: its script is over, and its threads wait without limit.
   * - `unmoved`: its stack is as at the first request.
   * - `paused`: its stack has changed, but not since the last request. It may be waiting for a device.
   * - `working`: anything else, on any thread.
   */
  state: Schema.Literal("waiting", "loading", "joining", "unmoved", "paused", "working"),
  /** The main thread's stack has changed since the first request, so its handler may have run. */
  moved: Schema.Boolean
})
export type Activity = typeof Activity.Type

/** After an exception or a `Teardown`: the process has run its exit handlers and flushed its files. */
const Finalizing = Schema.TaggedStruct("Finalizing", {})

export const fromWorker = [WatchStop, StopCount, Stopping, Signalled, SigtermTrapped, Activity, Finalizing] as const
export const toWorker = [StopPoll, StopPlan, ActivityRequest] as const
