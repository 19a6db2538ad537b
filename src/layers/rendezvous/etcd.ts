import { createSecureContext } from "node:tls"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import { RendezvousRefusedError } from "../../errors/cluster.js"
import type { JobError } from "../../errors/job.js"
import { type JoinedJob, joinJob } from "./cluster/cluster.js"
import { glooInterface, loopbackFor } from "./network/address.js"
import { formatEndpoint } from "./network/Network.js"
import { type ClusterOptions, type CommandOptions, finiteMillis, nodeSettings } from "./options.js"
import { tokenVariable } from "./secret.js"
import { etcdStore } from "./store/etcd.js"
import type { GatewayOptions } from "./store/gateway.js"
import { tcpNetwork } from "./tcpNetwork.js"

export interface EtcdOptions extends ClusterOptions, GatewayOptions {
  /** Where the job's keys go. `/regroup` by default. */
  readonly prefix?: string | undefined
  /** The longest outage of etcd that the job rides out. By default three node timeouts, and at least 15 seconds. */
  readonly storeTimeout?: Duration.DurationInput | undefined
}

/** Joins a job whose membership is kept in etcd. */
export const joinWithEtcd = Effect.fnUntraced(function* (
  options: EtcdOptions & CommandOptions
): Effect.fn.Return<JoinedJob, JobError, Scope.Scope> {
  const { address, endpoints, prefix, storeTimeout, tls } = options
  const timeout = (nodeTimeout: number) =>
    storeTimeout === undefined ? Math.max(3 * nodeTimeout, 15_000) : finiteMillis(storeTimeout)
  const loopback = loopbackFor(
    endpoints.map(({ host }) => host),
    address
  )
  const settings = yield* nodeSettings({ ...options, address: loopback ?? address }, { prefix, timeout })
  if (tls !== undefined) {
    yield* Effect.try({
      try: () => createSecureContext(tls),
      catch: (error) =>
        new RendezvousRefusedError({ ranks: [], reason: `its TLS certificate or key cannot be used: ${error}` })
    })
  }

  return yield* joinJob(
    {
      store: yield* etcdStore(options),
      network: tcpNetwork(loopback, {
        nodes: settings.terms.maxNodes,
        storePorts: endpoints.map(({ port }) => port),
        onRefusal: settings.onRefusal
      }),
      endpoint: endpoints.map(formatEndpoint).join(","),
      // Whoever may read the job's keys in etcd may join it; a token narrows that further.
      secret: yield* tokenVariable,
      durable: true,
      isHostedHere: () => false,
      interfaceFor: glooInterface,
      adviceOnLoss:
        "Check etcd and this node's network. To ride out longer outages, raise store_timeout in --rdzv-conf",
      causesIfUnreachable: ["etcd is not running there, or has no quorum", "a firewall is in the way"]
    },
    settings
  )
})
