/** How the nodes of a job find one another, from torchrun's rendezvous flags. */
import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import { didYouMean } from "../../../errors/suggest.js"
import type { Endpoint } from "../../../services/settings/forms.js"
import { UsageError } from "../exit.js"
import type { Flags } from "./flags.js"
import * as Values from "./values.js"

export type Topology =
  /** No store is needed. Without a port, each attempt gets a free one. */
  | { readonly _tag: "OneNode"; readonly address: string; readonly port: number | undefined }
  /** One agent hosts the store at `host:port`: under static node 0, under c10d the one that `host` names. */
  | { readonly _tag: "Hosted"; readonly host: string; readonly port: number; readonly nodeRank: number | undefined }
  | { readonly _tag: "Etcd"; readonly endpoints: ReadonlyArray<Endpoint & { readonly port: number }> }

const seconds = Schema.optional(Values.Time)
const text = Schema.optional(Values.Name)

/** The keys of `--rdzv-conf`. torchrun's two etcd backends name the same things differently. */
export const RendezvousConf = Schema.Struct({
  timeout: seconds,
  join_timeout: seconds,
  last_call_timeout: seconds,
  is_host: Schema.optional(Values.Switch),
  protocol: Schema.optional(Values.choice("http", "https")),
  cacert: text,
  ca_cert: text,
  cert: text,
  ssl_cert: text,
  key: text,
  ssl_cert_key: text,
  etcd_prefix: text,
  user: text,
  store_timeout: seconds
})
export type RendezvousConf = typeof RendezvousConf.Type

/** They tune parts of torchrun that Regroup does not have. */
const idleKeys = [
  "close_timeout",
  "heartbeat_timeout",
  "keep_alive_interval",
  "keep_alive_max_attempt",
  "read_timeout",
  "store_type",
  "rank",
  "use_libuv"
]

export const readConf = (flags: Flags): Either.Either<RendezvousConf, UsageError> =>
  Values.decodeAll(RendezvousConf, flags.rdzvConf, (key) => `${key} in --rdzv-conf`)

/** What was given and will not be used. torchrun runs such a job too. */
export const topologyWarnings = (flags: Flags): ReadonlyArray<string> => {
  const known = [...Object.keys(RendezvousConf.fields), ...idleKeys]
  const warnings = [...flags.rdzvConf.keys()]
    .filter((key) => !known.includes(key))
    .map((key) => `--rdzv-conf has no key ${key}, so it is ignored.${didYouMean(key, known)}`)
  return flags.rdzvBackend !== "static" && flags.nodeRank
    ? [...warnings, `--node-rank is only for --rdzv-backend static; ${flags.rdzvBackend} chooses the ranks itself.`]
    : warnings
}

/** Whether torchrun would run the job as `--standalone`, and so give it a random id. */
export const isStandalone = (flags: Flags): boolean =>
  flags.standalone ||
  (flags.rdzvBackend === "static" &&
    flags.rdzvEndpoint.length === 0 &&
    flags.masterPort === undefined &&
    flags.nnodes.max === 1)

const refuse = (message: string) => Either.left(new UsageError({ message }))

const hosted = (host: string, port: number, nodeRank?: number): Either.Either<Topology, UsageError> =>
  port === 0
    ? refuse("several nodes cannot meet on port 0: give a port that all of them know.")
    : Either.right({ _tag: "Hosted", host, port, nodeRank })

export const chooseTopology = (flags: Flags): Either.Either<Topology, UsageError> => {
  const { nnodes, nodeRank = 0, rdzvBackend, rdzvEndpoint } = flags
  const [endpoint] = rdzvEndpoint
  const alone = Either.right<Topology>({ _tag: "OneNode", address: flags.localAddr ?? "127.0.0.1", port: undefined })
  if (isStandalone(flags)) {
    return nnodes.min === 1 ? alone : refuse(`--standalone is for one node, but --nnodes asks for ${nnodes.min}.`)
  }
  if (rdzvBackend === "etcd" || rdzvBackend === "etcd-v2") {
    const endpoints = endpoint ? rdzvEndpoint : [{ host: "localhost", port: undefined }]
    return Either.right({ _tag: "Etcd", endpoints: endpoints.map((each) => ({ ...each, port: each.port ?? 2379 })) })
  }
  if (rdzvBackend !== "static" && rdzvBackend !== "c10d") {
    const hint = didYouMean(rdzvBackend, ["static", "c10d", "etcd", "etcd-v2"])
    return refuse(
      `--rdzv-backend must be static, c10d, etcd or etcd-v2, not "${rdzvBackend}".${hint || " Regroup cannot load torchrun's Python plug-ins."}`
    )
  }
  if (rdzvEndpoint.length > 1)
    return refuse(`--rdzv-endpoint takes one address for ${rdzvBackend}; only etcd takes a list.`)
  if (rdzvBackend === "c10d")
    return nnodes.max === 1 ? alone : hosted(endpoint?.host ?? "localhost", endpoint?.port ?? 29400)

  if (nodeRank >= nnodes.max)
    return refuse(`--node-rank must be below --nnodes, which is ${nnodes.max}, not ${nodeRank}.`)
  const { host, port } = endpoint ?? { host: flags.masterAddr ?? "127.0.0.1", port: flags.masterPort ?? 29500 }
  if (port === undefined) return refuse(`--rdzv-endpoint needs a port for the static backend, as in ${host}:29500.`)
  return nnodes.max === 1
    ? Either.right({ _tag: "OneNode", address: host, port: port === 0 ? undefined : port })
    : hosted(host, port, nodeRank)
}
