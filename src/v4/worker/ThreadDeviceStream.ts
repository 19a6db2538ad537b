import * as Effect from "effect4/Effect"
import * as Layer from "effect4/Layer"
import type * as Scope from "effect4/Scope"
import * as Core from "../../index.js"
import { withCoreDurations } from "../bridge/durations.js"
import { scopedFromCore } from "../bridge/fromCore.js"
import { DeviceStream } from "../services.js"
import type { StreamOptions as Options } from "../shapes.js"
import { deviceStream } from "./adapters.js"

export type { Options }

export const make = (options: Options = {}): Effect.Effect<DeviceStream["Service"], never, Scope.Scope> =>
  Effect.map(
    scopedFromCore(Core.ThreadDeviceStream.make(withCoreDurations(options, "timeout", "abortTimeout"))),
    deviceStream
  )

/**
 * Runs work on a worker thread, so that even a call that blocks can be survived. The thread starts at first use. Under
 * `TestClock`, a kernel that ends within 2 real seconds takes no time.
 */
export const layer = (options?: Options): Layer.Layer<DeviceStream> => Layer.effect(DeviceStream, make(options))
