import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"

export interface Requests {
  /** Succeeds with a signal's name once the job should stop, and at once ever after. */
  readonly requested: Effect.Effect<string>
  /** Succeeds once the grace period should be skipped, and at once ever after. */
  readonly hurried: Effect.Effect<void>
  /** Signals that each rank should get, and that end nothing. */
  readonly forwarded: Stream.Stream<NodeJS.Signals>
}

/**
 * Requests from outside the job. Unlike an interrupt, one lets the workers save a checkpoint first. By default none
 * ever comes.
 */
export class Shutdown extends Context.Reference<Shutdown>()("effect-regroup/Shutdown", {
  defaultValue: (): Requests => ({ requested: Effect.never, hurried: Effect.never, forwarded: Stream.empty })
}) {}
