import * as Context3 from "effect/Context"
import * as Effect3 from "effect/Effect"
import * as Effect from "effect4/Effect"
import * as Layer from "effect4/Layer"
import type * as Core from "../../index.js"
import { followingCallers } from "../bridge/callers.js"
import { NativeContext } from "../bridge/contexts.js"
import { scopedToCore } from "../bridge/toCore.js"
import { servicesFromCore } from "./adapters.js"

/** Whatever else the worker needs is in the context of Effect 4's that travels with the core's. */
export function workerToCore<A>(
  worker: Effect.Effect<A, unknown, unknown>,
  layer: Layer.Layer<never, unknown, unknown> | undefined
): Effect3.Effect<A, unknown, Core.WorkerServices>
export function workerToCore<A>(
  worker: Effect.Effect<A, unknown, unknown>,
  layer: Layer.Layer<never, unknown, unknown> | undefined
): Effect3.Effect<A, unknown, unknown> {
  // The layer is built in the worker's own scope, so its services are still there for the worker's finalizers.
  const layered = layer
    ? Effect.flatMap(Layer.build(layer), (services) => Effect.provideContext(worker, services))
    : worker
  return Effect3.flatMap(Effect3.context<Core.WorkerServices>(), (core) =>
    Effect3.provideService(
      scopedToCore(Effect.provideContext(layered, servicesFromCore(core))),
      NativeContext,
      followingCallers(Context3.get(core, NativeContext))
    )
  )
}
