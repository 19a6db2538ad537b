import * as Effect from "effect4/Effect"
import * as Layer from "effect4/Layer"
import type * as Scope from "effect4/Scope"
import * as Core from "../../index.js"
import { withCoreDurations } from "../bridge/durations.js"
import { scopedFromCore } from "../bridge/fromCore.js"
import { toCore } from "../bridge/toCore.js"
import { DeviceStream } from "../services.js"
import type { StreamOptions as Options } from "../shapes.js"
import { deviceStream } from "./adapters.js"

export type { Options }

/** A device's own way to wait and to give up. */
export interface Device<R = never> {
  /** Ends when all the device's work so far has. It must not block the event loop. */
  readonly synchronize: Effect.Effect<unknown, unknown, R>
  /** Runs after a timeout. It should make a stuck `synchronize` return, as aborting a communicator does. */
  readonly abort?: Effect.Effect<unknown, unknown, R> | undefined
}

/**
 * Puts the deadline around any device's own synchronize. Kernels run in this thread, in order, so they should only
 * launch the device's work, not wait for it.
 */
export const make = <R = never>(
  { abort, synchronize }: Device<R>,
  options: Options = {}
): Effect.Effect<DeviceStream["Service"], never, R | Scope.Scope> => {
  const device = { synchronize: toCore(synchronize), abort: abort && toCore(abort) }
  const core = Core.CustomDeviceStream.make(device, withCoreDurations(options, "timeout", "abortTimeout"))
  return Effect.map(scopedFromCore(core), deviceStream)
}

export const layer = <R = never>(
  device: Device<R>,
  options?: Options
): Layer.Layer<DeviceStream, never, Exclude<R, Scope.Scope>> => Layer.effect(DeviceStream, make(device, options))
