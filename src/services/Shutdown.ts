import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"

export interface Requests {
  /** Waits until the job should stop, and gives the signal's name. From then on it succeeds at once. */
  readonly requested: Effect.Effect<string>
  /** Waits until the grace period should be skipped. From then on it succeeds at once. */
  readonly hurried: Effect.Effect<void>
  /** Signals to pass on to each rank. They do not stop the job. */
  readonly forwarded: Stream.Stream<NodeJS.Signals>
}

/**
 * Requests to stop that come from outside the job. Unlike an interruption, a request lets the workers save a checkpoint
 * first. By default none ever comes.
 */
export class Shutdown extends Context.Reference<Shutdown>()("effect-regroup/Shutdown", {
  defaultValue: (): Requests => ({ requested: Effect.never, hurried: Effect.never, forwarded: Stream.empty })
}) {}
