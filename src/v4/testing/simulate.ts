import type * as Effect from "effect4/Effect"
import * as Core from "../../testing.js"
import { fromCore } from "../bridge/fromCore.js"
import type { Simulation } from "../shapes.js"

export type { Simulation }

/** Drives the real supervisor through the job and the faults that the seed draws, in virtual time, and checks it. */
export const simulate = (seed: number): Effect.Effect<Simulation> => fromCore(Core.simulate(seed))
