import type { AgentOptions } from "node:https"
import * as Redacted3 from "effect/Redacted"
import type * as Layer from "effect4/Layer"
import * as Redacted from "effect4/Redacted"
import * as Core from "../../index.js"
import { withCoreDurations } from "../bridge/durations.js"
import type { EtcdOptions } from "../shapes.js"
import { rendezvousFromCore } from "./coreLayers.js"
import type { Rendezvous } from "./Rendezvous.js"

export interface Options extends EtcdOptions {
  /** The contents of PEM files. Even an empty object turns TLS on. */
  readonly tls?: Pick<AgentOptions, "ca" | "cert" | "key"> | undefined
  readonly credentials?: { readonly user: string; readonly password: Redacted.Redacted } | undefined
}

/** A job on several nodes, any of which may be lost. etcd holds its membership. */
export const layer = ({ credentials, ...options }: Options): Layer.Layer<Rendezvous> =>
  rendezvousFromCore(
    "etcd",
    Core.EtcdRendezvous.layer({
      ...withCoreDurations(options, "nodeTimeout", "startupTimeout", "lastCall", "storeTimeout"),
      credentials: credentials && { ...credentials, password: Redacted3.make(Redacted.value(credentials.password)) }
    })
  )
