import { hostname } from "node:os"
import * as Effect from "effect/Effect"
import { isLoopback, ownAddress } from "../../../layers/rendezvous/network/address.js"
import { checkPort, freePort } from "../../../layers/rendezvous/network/freePort.js"
import { formatEndpoint } from "../../../layers/rendezvous/network/Network.js"
import { etcdStore } from "../../../layers/rendezvous/store/etcd.js"
import { etcdOptions } from "../run/cluster.js"
import type { Flags } from "../run/flags.js"
import type { RendezvousConf, Topology } from "../run/topology.js"
import { about, type Finding } from "./finding.js"

const [ports, address, etcd] = [about("Ports"), about("Address"), about("etcd")]

export const examinePorts = Effect.fnUntraced(function* (topology: Topology) {
  const elsewhere =
    topology._tag === "Hosted" && ((topology.nodeRank ?? 0) > 0 || (yield* ownAddress(topology.host)) === undefined)
  const given = topology._tag === "Etcd" || elsewhere ? undefined : topology.port
  if (given !== undefined) {
    return yield* Effect.match(checkPort(given), {
      onSuccess: () => ports.ok(`port ${given} is free`),
      onFailure: (error) =>
        ports.problem(`port ${given} cannot be used: ${error.message}`, "Choose another, or end the job that holds it.")
    })
  }
  return yield* Effect.match(Effect.scoped(freePort), {
    onSuccess: (port) => ports.ok(`each attempt can get a fresh port, such as ${port}`),
    onFailure: (error) => ports.problem(error.cause, "Give one with --master-port.")
  })
})

export const examineAddress = Effect.fnUntraced(function* ({ localAddr }: Flags, topology: Topology) {
  const name = localAddr ?? hostname()
  const own = yield* ownAddress(name)
  if (own === undefined) {
    const finding = localAddr === undefined ? address.note : address.problem
    return finding(
      `${name} does not resolve to an address of this machine`,
      "Set --local-addr to one that the other nodes can reach."
    )
  }
  if (!isLoopback(own)) return address.ok(`${name} is ${own}`)
  return topology._tag === "OneNode"
    ? address.ok(`${name} stands for loopback, which is all that one node needs`)
    : address.note(
        `${name} stands for loopback, so the address on the route to the store is advertised`,
        "If the other nodes cannot reach that one, set --local-addr."
      )
})

/** Asks each member by itself, since a job would quietly pass over one that is down. */
export const examineEtcd = (topology: Topology, conf: RendezvousConf): Effect.Effect<ReadonlyArray<Finding>> =>
  Effect.gen(function* () {
    if (topology._tag !== "Etcd")
      return [etcd.ok("not in use; to check one, add --rdzv-backend etcd --rdzv-endpoint HOST")]
    const options = yield* etcdOptions(conf, topology)
    const faults = yield* Effect.forEach(
      options.endpoints,
      (endpoint) =>
        Effect.flatMap(etcdStore({ ...options, endpoints: [endpoint] }), (store) =>
          store.list(`${options.prefix ?? "/regroup"}/doctor/`)
        ).pipe(
          Effect.scoped,
          Effect.match({ onSuccess: () => undefined, onFailure: (error) => error.reason }),
          Effect.map((fault) => ({ where: formatEndpoint(endpoint), fault }))
        ),
      { concurrency: "unbounded" }
    )
    const finding = faults.some(({ fault }) => fault === undefined) ? etcd.note : etcd.problem
    return faults.map(({ fault, where }) =>
      fault === undefined
        ? etcd.ok(`${where} answers`)
        : finding(`${where}: ${fault}`, "Start that member, or correct --rdzv-endpoint and --rdzv-conf.")
    )
  }).pipe(
    Effect.catchTag("UsageError", ({ message }) => Effect.succeed([etcd.problem(message, "Correct --rdzv-conf.")]))
  )
