/** Puts a job's devices and ranks together, for its way of recovering and for whoever controls it while it runs. */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { makePool, type Pool } from "../../layers/worker-group/pool/oneForOne.js"
import { Devices } from "../../services/Devices.js"
import { WorkerGroup } from "../../services/WorkerGroup.js"

/** What the handle of `start` puts around the job's services. */
export interface Controls {
  /** As many workers as are wanted now. It takes the place of `worldSize` in the settings. */
  readonly counted: Devices["Type"]
  readonly aroundDevices: (devices: Devices["Type"]) => Devices["Type"]
  /** Goes around each group that starts ranks itself. With one-for-one recovery, each rank has one. */
  readonly aroundRanks: (group: WorkerGroup["Type"]) => WorkerGroup["Type"]
  /** Goes around the group that the supervisor sees. */
  readonly aroundJob: (pool: Pool) => WorkerGroup["Type"]
}

const wrap = <I, S, E, R>(
  layer: Layer.Layer<I, E, R>,
  tag: Context.Tag<I, S>,
  around: ((service: S) => S) | undefined
) => (around === undefined ? layer : Layer.map(layer, (built) => Context.make(tag, around(Context.get(built, tag)))))

export const groupLayer = <E, R>(
  own: { readonly devices: Layer.Layer<Devices, E, R>; readonly group: Layer.Layer<WorkerGroup, E, R> },
  oneForOne: boolean,
  controls: Controls | undefined
): Layer.Layer<Devices | WorkerGroup, E, R> => {
  const devices = wrap(own.devices, Devices, controls?.aroundDevices)
  const ranks = wrap(own.group, WorkerGroup, controls?.aroundRanks)
  if (!oneForOne) {
    const whole = controls && ((group: WorkerGroup["Type"]) => controls.aroundJob({ group, resized: Effect.void }))
    return Layer.merge(devices, wrap(ranks, WorkerGroup, whole))
  }
  const pooled = Effect.gen(function* () {
    const built = Context.get(yield* Layer.build(devices), Devices)
    const pool = yield* makePool(ranks, built.check)
    // The pool checks the devices before it starts a rank, so that the others stay watched meanwhile.
    return Context.make(Devices, { ...built, check: Effect.void }).pipe(
      Context.add(WorkerGroup, controls?.aroundJob(pool) ?? pool.group)
    )
  })
  return Layer.scopedContext(pooled)
}
