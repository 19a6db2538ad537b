/** One worker's services, with no supervisor and no other rank. */
import * as Context3 from "effect/Context"
import * as Effect3 from "effect/Effect"
import * as Layer3 from "effect/Layer"
import * as Context from "effect4/Context"
import * as Effect from "effect4/Effect"
import * as Layer from "effect4/Layer"
import * as Scope from "effect4/Scope"
import * as Core from "../../testing.js"
import { fromCore, scopedFromCore } from "../bridge/fromCore.js"
import { dataFromCore } from "../bridge/nativeErrors.js"
import { callFromCore } from "../bridge/requests.js"
import { scopedToCore } from "../bridge/toCore.js"
import type { JobError } from "../errors.js"
import type { Call, Procedure } from "../Inbox.js"
import type { WorkerServices } from "../services.js"
import type * as Shapes from "../shapes.js"
import { servicesFromCore } from "../worker/adapters.js"

/** What a worker has told its supervisor. */
export type Heard = Shapes.Heard<JobError>

/** What another rank gives to a call. `own` is what the rank under test gave. */
export type Peers = (call: Shapes.PeerCall) => unknown

export interface Options extends Shapes.TestWorkerOptions {
  /** By default, every other rank gives to a collective what this one gives. */
  readonly peers?: Peers | undefined
}

/** The test's side of the worker. */
export class Controls extends Context.Service<
  Controls,
  {
    readonly heard: Effect.Effect<Heard>
    readonly stop: Effect.Effect<void>
    readonly call: (procedure: Procedure, payload: unknown) => Effect.Effect<unknown, unknown, unknown>
  }
>()("effect-regroup/TestWorker") {}

const make = Effect.fnUntraced(function* (options: Options | undefined) {
  const core = yield* scopedFromCore(Layer3.build(Core.TestWorker.layer(options)))
  const scope = yield* fromCore(Effect3.provide(scopedToCore(Effect.scope), core))
  const { call, heard, stop } = Context3.get(core, Core.TestWorker.Controls)
  return servicesFromCore(core).pipe(
    Context.add(Scope.Scope, scope),
    Context.add(Controls, {
      // The type replaces errors just as `dataFromCore` does.
      heard: Effect.map(fromCore(heard), (all) => dataFromCore(all) as Heard),
      stop: fromCore(stop, { hurry: true }),
      call: callFromCore(call)
    })
  )
})

/**
 * Gives a worker all its services. Collectives return at once, and checkpoints are kept in memory.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { Collective } from "effect-regroup/v4"
 * import { TestWorker } from "effect-regroup/v4/testing"
 *
 * const worker = Collective.use((group) => group.allReduce(10))
 * const alone = Effect.provide(worker, TestWorker.layer({ rank: 1, worldSize: 4 }))
 * console.log(await Effect.runPromise(alone)) // prints: 40
 * ```
 */
export const layer = (options?: Options): Layer.Layer<WorkerServices | Controls> => Layer.effectContext(make(options))

/** What the worker has told its supervisor so far. */
export const heard: Effect.Effect<Heard, never, Controls> = Controls.use((controls) => controls.heard)

/** Asks the worker to stop, through `Checkpoints.shouldStop` and its `Inbox`. */
export const stop: Effect.Effect<void, never, Controls> = Controls.use((controls) => controls.stop)

/** Sends a request to the worker's `Inbox`, as a job's `call` does. */
export const call = ((procedure: Procedure, payload: unknown) =>
  // The procedure's own Schemas have decoded the answer.
  Controls.use((controls) => controls.call(procedure, payload))) as Call<JobError, Controls>
