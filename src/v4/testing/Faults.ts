import * as Context3 from "effect/Context"
import * as Layer3 from "effect/Layer"
import type * as Duration from "effect4/Duration"
import * as Effect from "effect4/Effect"
import * as Layer from "effect4/Layer"
import * as Core from "../../testing.js"
import { CoreContext } from "../bridge/contexts.js"
import { errorToCore } from "../bridge/coreErrors.js"
import { withCoreDurations } from "../bridge/durations.js"
import { scopedFromCore } from "../bridge/fromCore.js"
import type { Fault, Target, When } from "../shapes.js"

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
export const slowStart = (target: Target, delay: Duration.Input): Fault => ({ _tag: "SlowStart", ...target, delay })

/** The rank takes this long to end once it is told to stop. */
export const slowStop = (target: Target, delay: Duration.Input): Fault => ({ _tag: "SlowStop", ...target, delay })

const faultToCore = (fault: Fault): Core.Faults.Fault => {
  if ("delay" in fault) return withCoreDurations(fault, "delay")
  return withCoreDurations(fault._tag === "Fail" ? { ...fault, error: errorToCore(fault.error) } : fault, "after")
}

/** Makes the faults happen to any job of fibers that it is provided to. The supervisor is the real one. */
export const layer = (...faults: ReadonlyArray<Fault>): Layer.Layer<never> =>
  Layer.effect(
    CoreContext,
    Effect.zipWith(
      CoreContext,
      scopedFromCore(Layer3.build(Core.Faults.layer(...faults.map(faultToCore)))),
      (outer, own) => Context3.merge(outer, own)
    )
  )
