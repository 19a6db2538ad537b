import * as Redacted3 from "effect/Redacted"
import type * as Layer from "effect4/Layer"
import * as Redacted from "effect4/Redacted"
import * as Core from "../../index.js"
import { withCoreDurations } from "../bridge/durations.js"
import type { HostedOptions } from "../shapes.js"
import { rendezvousFromCore } from "./coreLayers.js"
import type { Rendezvous } from "./Rendezvous.js"

export interface Options extends HostedOptions {
  /** By default `REGROUP_TOKEN`, else a private file in the user's config folder. `false` lets anyone join. */
  readonly secret?: Redacted.Redacted | false | undefined
}

/** A job on several nodes, with nothing to install. One of them holds its membership, and must not be lost. */
export const layer = ({ secret, ...options }: Options): Layer.Layer<Rendezvous> =>
  rendezvousFromCore(
    "hosted",
    Core.HostedRendezvous.layer({
      ...withCoreDurations(options, "nodeTimeout", "startupTimeout", "lastCall"),
      secret: secret && Redacted3.make(Redacted.value(secret))
    })
  )
