import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type { DeviceError } from "../errors/devices.js"
import type { WorkerGroupStartupTimeoutError, WorkerHealthCheckFailedError } from "../errors/worker.js"

/** The workers that this node can offer to an attempt. */
export interface Placement {
  /** One entry for each worker, by local rank: the variables that tell it its device. */
  readonly workers: ReadonlyArray<Readonly<Record<string, string>>>
  /** The first worker's global rank, where a rank table dictates it. */
  readonly firstRank?: number | undefined
  /** How many ranks that table has on all nodes together. */
  readonly worldSize?: number | undefined
}

/**
 * Decides, before each attempt, which of this node's devices get a worker.
 *
 * @example
 * ```ts
 * import { Effect, Layer } from "effect"
 * import { Devices, launch } from "effect-regroup"
 *
 * const workers = [{ CARD: "a" }, { CARD: "b" }]
 * const devices = Layer.succeed(Devices, { place: Effect.succeed({ workers }), check: Effect.void })
 * await Effect.runPromise(launch({ command: "printenv", args: ["CARD"] }, { devices })) // prints: b
 * ```
 */
export class Devices extends Context.Tag("effect-regroup/Devices")<
  Devices,
  {
    /** Runs before the node joins. A failure ends the job on this node. */
    readonly place: Effect.Effect<Placement, DeviceError | WorkerGroupStartupTimeoutError>
    /** Runs before the workers start. A failure fails the attempt. */
    readonly check: Effect.Effect<void, WorkerHealthCheckFailedError>
  }
>() {}
