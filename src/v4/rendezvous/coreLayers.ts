/** A `Rendezvous` of Effect 4's only stands for a layer of the core's, which the job builds on its own journal. */
import * as Effect3 from "effect/Effect"
import * as Layer3 from "effect/Layer"
import * as Context from "effect4/Context"
import * as Layer from "effect4/Layer"
import type * as Core from "../../index.js"
import { scopedToCore } from "../bridge/toCore.js"
import { Rendezvous } from "./Rendezvous.js"

type CoreLayer = Layer3.Layer<Core.Rendezvous, Core.JobError, Core.Journal>

const layers = new WeakMap<Rendezvous["Service"], CoreLayer>()

export const rendezvousFromCore = (kind: Rendezvous["Service"]["kind"], layer: CoreLayer): Layer.Layer<Rendezvous> => {
  const service = { kind }
  layers.set(service, layer)
  return Layer.succeed(Rendezvous, service)
}

export const rendezvousToCore = (
  layer: Layer.Layer<Rendezvous, unknown, unknown>
): Layer3.Layer<Core.Rendezvous, unknown, unknown> =>
  Layer3.unwrapScoped(
    Effect3.map(
      scopedToCore(Layer.build(layer)),
      (built) =>
        layers.get(Context.get(built, Rendezvous)) ??
        Layer3.die(new TypeError("rendezvous must come from HostedRendezvous or EtcdRendezvous"))
    )
  )
