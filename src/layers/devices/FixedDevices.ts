import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { Devices } from "../../services/Devices.js"

/** The same number of workers at every attempt, with no checks. */
export const layer = (workers: number): Layer.Layer<Devices> =>
  Layer.succeed(Devices, {
    place: Effect.sync(() => ({ workers: Array.from({ length: workers }, () => ({})) })),
    check: Effect.void
  })
