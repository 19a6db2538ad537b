import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type * as Option from "effect/Option"
import type { CollectiveError } from "../errors/collective.js"

/**
 * What a rank carries from one attempt to the next, when the job recovers in place.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { Collective, launch, Recovery } from "effect-regroup"
 *
 * const worker = Effect.gen(function* () {
 *   const { attempt, barrier, rank } = yield* Collective
 *   yield* attempt === 0 && rank === 1 ? Effect.fail("a crash") : barrier
 *   return (yield* Recovery).survived
 * })
 * const job = launch(worker, { worldSize: 2, recovery: "in-place", restart: 1 })
 * console.log(await Effect.runPromise(job)) // prints: [ true, false ]
 * ```
 */
export class Recovery extends Context.Tag("effect-regroup/Recovery")<
  Recovery,
  {
    /** Whether this rank kept its memory from the attempt before. */
    readonly survived: boolean
    /** Builds a layer once in the rank's life, and releases it when the rank is replaced or the job ends. */
    readonly build: <A, E, R>(layer: Layer.Layer<A, E, R>) => Effect.Effect<Context.Context<A>, E, R>
    /**
     * A collective. Each rank lists the steps that it can resume from, and all get the newest that every rank lists:
     * that of the rank furthest behind, if the others still have it.
     */
    readonly agree: (steps: Iterable<number>) => Effect.Effect<Option.Option<number>, CollectiveError>
  }
>() {
  /** The same layer, but a rank that survives a restart keeps its services. Layers are told apart by reference. */
  static readonly retain = <A, E, R>(layer: Layer.Layer<A, E, R>): Layer.Layer<A, E, R | Recovery> =>
    Layer.effectContext(Effect.flatMap(Recovery, (recovery) => recovery.build(layer)))
}
