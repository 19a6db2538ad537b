import * as Schema from "effect/Schema"

/*
 * How ranks agree on the call of `should_stop` at which they stop. Each counts its own calls, and after the first
 * nothing is sent until a stop is pending. The last three messages tell a teardown whom to wait for.
 */

/** The rank's first call, which waits for a `StopPlan`. */
export const WatchStop = Schema.TaggedStruct("WatchStop", {})

/** A stop is pending. The rank answers `StopCount` at once, and holds further calls until the next `StopPlan`. */
export const StopPoll = Schema.TaggedStruct("StopPoll", {})

/** How many calls have returned on this rank. */
export const StopCount = Schema.TaggedStruct("StopCount", { calls: Schema.NonNegativeInt })

/** Calls give true from this one on, counting from 1. With null, all give false. */
export const StopPlan = Schema.TaggedStruct("StopPlan", { call: Schema.NullOr(Schema.Int) })

/** A call has given true, so a normal exit no longer means that the work is done. */
export const Stopping = Schema.TaggedStruct("Stopping", {})

/** The rank got a signal from outside the job, and is still running. The whole job should stop. */
export const Signalled = Schema.TaggedStruct("Signalled", { signal: Schema.String })

/**
 * The process `pid` now catches SIGTERM, so as to say `Signalled`. With `fatal`, the signal would otherwise have ended
 * it at once, so a teardown kills it outright: a handler cannot run while the process is stuck in a collective.
 */
export const SigtermTrapped = Schema.TaggedStruct("SigtermTrapped", { pid: Schema.Int, fatal: Schema.Boolean })

/** Asks a Python process that catches SIGTERM what it is doing: just before a teardown's signal, and then repeatedly. */
export const ActivityRequest = Schema.TaggedStruct("ActivityRequest", {})

export const Activity = Schema.TaggedStruct("Activity", {
  /** SIGTERM's handler. Stacks show nothing of a `native` one. `inert` is a framework's own, with nothing to save. */
  handler: Schema.Literal("python", "native", "inert"),
  /**
   * `waiting`: for other ranks. `loading`: it waits for a batch. `joining`: its script is over, and its threads wait
   * without limit. `unmoved`: where it was at the first request. `paused`: elsewhere, in the same call as at the last
   * request, which may be waiting for a device. `working`: anything else, on any thread.
   */
  state: Schema.Literal("waiting", "loading", "joining", "unmoved", "paused", "working"),
  /** The main thread has left the place of the first request, so its handler may have run. */
  moved: Schema.Boolean
})
export type Activity = typeof Activity.Type

/** After an exception or a `Teardown`: the process has run its exit handlers and flushed its files. */
export const Finalizing = Schema.TaggedStruct("Finalizing", {})

export const fromWorker = [WatchStop, StopCount, Stopping, Signalled, SigtermTrapped, Activity, Finalizing] as const
export const toWorker = [StopPoll, StopPlan, ActivityRequest] as const
