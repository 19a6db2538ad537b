import type * as Duration from "effect/Duration"
import * as Layer from "effect/Layer"
import { AroundRank } from "../../layers/worker-group/fibers.js"
import { type Fault, inject, type Target, type When } from "./inject.js"

export type { Fault, Target, When }

/** The rank dies with no message, as if by SIGKILL. */
export const crash = (when: When): Fault => ({ _tag: "Crash", ...when })

/** The rank's worker fails with `error`. */
export const fail = (when: When, error: unknown = new Error("an injected failure")): Fault => ({
  _tag: "Fail",
  ...when,
  error
})

/** The rank joins no more collectives, reports nothing and never ends, though it still sends heartbeats. */
export const hang = (when: When): Fault => ({ _tag: "Hang", ...when })

/** A hang without heartbeats, as under SIGSTOP or with a blocked event loop. */
export const freeze = (when: When): Fault => ({ _tag: "Freeze", ...when })

/** The rank's device streams never finish another `synchronize`. */
export const stuckStream = (when: When): Fault => ({ _tag: "StuckStream", ...when })

/** The rank's worker starts late. */
export const slowStart = (target: Target, delay: Duration.DurationInput): Fault => ({
  _tag: "SlowStart",
  ...target,
  delay
})

/** The rank takes this long to end once it is told to stop. */
export const slowStop = (target: Target, delay: Duration.DurationInput): Fault => ({
  _tag: "SlowStop",
  ...target,
  delay
})

/**
 * Makes the faults happen to any job of fibers that it is provided to. The supervisor is the real one.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { launch } from "effect-regroup"
 * import { Faults } from "effect-regroup/testing"
 *
 * const job = Effect.provide(launch(Effect.never, { worldSize: 2 }), Faults.layer(Faults.crash({ rank: 1 })))
 * console.log((await Effect.runPromise(Effect.flip(job))).message) // prints: died of SIGKILL
 * ```
 */
export const layer = (...faults: ReadonlyArray<Fault>): Layer.Layer<never> =>
  Layer.succeed(
    AroundRank,
    inject(faults, () => {})
  )
