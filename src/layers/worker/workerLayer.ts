import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"

/** The layer is built in the worker's own scope, so its services are still there for the worker's finalizers. */
export const withWorkerLayer = <A, E, R, S, EW, RW>(
  worker: Effect.Effect<A, E, R>,
  layer: Layer.Layer<S, EW, RW> | undefined
): Effect.Effect<A, E | EW, Exclude<R, S> | RW | Scope.Scope> =>
  layer === undefined
    ? // With no layer to infer it from, `S` is `never`.
      (worker as Effect.Effect<A, E, Exclude<R, S>>)
    : Effect.flatMap(Layer.build(layer), (services) => Effect.provide(worker, services))
