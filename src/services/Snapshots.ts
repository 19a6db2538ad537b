import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type * as Schema from "effect/Schema"

export interface StepsOptions<A, I, R> {
  /** Its encoded form may hold typed arrays, and whatever else `structuredClone` can copy. */
  readonly schema: Schema.Schema<A, I, R>
  /** The state before step 0. */
  readonly initial: NoInfer<A>
  /** Every rank has the same state. It is then held once on each node, and the job can go on at another world size. */
  readonly replicated?: boolean | undefined
}

/**
 * Runs a loop whose state outlives the ranks.
 *
 * @example
 * ```ts
 * import { Effect, Schema } from "effect"
 * import { Collective, launch, Snapshots } from "effect-regroup"
 *
 * const worker = Effect.gen(function* () {
 *   const { attempt } = yield* Collective
 *   return yield* (yield* Snapshots).steps(10, { schema: Schema.Number, initial: 0 }, (total, step) =>
 *     attempt === 0 && step === 6 ? Effect.fail("a crash") : Effect.succeed(total + step)
 *   )
 * })
 * console.log(await Effect.runPromise(launch(worker, { worldSize: 2, restart: 1 }))) // prints: [ 45, 45 ]
 * ```
 */
export class Snapshots extends Context.Tag("effect-regroup/Snapshots")<
  Snapshots,
  {
    /**
     * Runs the steps from 0 to `count` - 1 that remain, and gives the last state. Every rank calls it, once. If the job
     * is asked to stop, it saves the state and interrupts the worker.
     */
    readonly steps: <A, I, RS, E, R>(
      count: number,
      options: StepsOptions<A, I, RS>,
      step: (state: A, step: number) => Effect.Effect<NoInfer<A>, E, R>
    ) => Effect.Effect<A, E, RS | R>
  }
>() {}
