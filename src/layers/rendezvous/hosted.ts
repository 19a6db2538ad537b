import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as ExecutionStrategy from "effect/ExecutionStrategy"
import * as Redacted from "effect/Redacted"
import * as Scope from "effect/Scope"
import type { JobError } from "../../errors/job.js"
import { type JoinedJob, joinJob } from "./cluster/cluster.js"
import { timingOf } from "./cluster/timing.js"
import { glooInterface, isOwnName, loopbackFor, numeric, ownAddress } from "./network/address.js"
import { wrongSecret } from "./network/handshake.js"
import { type Endpoint, formatEndpoint, LinkError, type Listener } from "./network/Network.js"
import { type ClusterOptions, type CommandOptions, nodeSettings } from "./options.js"
import { findSecret, type Secret } from "./secret.js"
import { hostedStore, serveStore } from "./store/hosted.js"
import { makeMemoryStore } from "./store/memory.js"
import { tcpNetwork } from "./tcpNetwork.js"

export interface HostedOptions extends ClusterOptions {
  /** Where the store that holds the job's membership listens. */
  readonly endpoint: Endpoint
  /**
   * Whether this node hosts the store. By default node rank 0 does; without node ranks, the first agent on the machine
   * that the endpoint names.
   */
  readonly isHost?: boolean | undefined
  /** By default `REGROUP_TOKEN`, else a private file in the user's config folder. `false` lets anyone join. */
  readonly secret?: Redacted.Redacted | false | undefined
}

/** How long the hosting node keeps its store up for the others to read the job's last verdict. */
const lingerMillis = 1000
/** Failed dials of a port in use before another program is blamed. A previous host that is exiting fails fewer. */
const maxDialsOfBusyPort = 4

const chooseSecret = (given: HostedOptions["secret"]) =>
  given === undefined
    ? findSecret
    : Effect.succeed<Secret>({ value: given ? Redacted.value(given) : "", source: "the secret option" })

/** Joins a job whose membership is kept in a store that one of its nodes hosts. */
export const joinHosted = Effect.fnUntraced(function* (
  options: HostedOptions & CommandOptions
): Effect.fn.Return<JoinedJob, JobError, Scope.Scope> {
  const { address, endpoint, nodeRank } = options
  const loopback = loopbackFor([endpoint.host], address)
  const settings = yield* nodeSettings(
    { ...options, address: loopback ?? address },
    { timeout: (nodeTimeout) => nodeTimeout }
  )
  const secret = yield* chooseSecret(options.secret)
  const tcp = { nodes: settings.terms.maxNodes, storePorts: [endpoint.port], onRefusal: settings.onRefusal }
  const network = tcpNetwork(loopback, tcp)
  const isHost = options.isHost ?? (nodeRank === undefined ? undefined : nodeRank === 0)
  // The store's scope is made first so that it closes last, after this node's own use of the store.
  const hosting = yield* Scope.fork(yield* Effect.scope, ExecutionStrategy.sequential)
  let hosted: Listener | undefined
  let admitted = false
  let failedDials = 0

  const host = Effect.gen(function* () {
    const listener = yield* tcpNetwork(loopback && numeric(endpoint.host), tcp).listen(endpoint.port, secret.value)
    const store = yield* makeMemoryStore(timingOf(settings.terms.nodeTimeout).beat)
    const clientsGone = yield* serveStore(store, listener)
    yield* Effect.addFinalizer(() => Effect.interruptible(Effect.timeoutOption(clientsGone, lingerMillis)))
    hosted = listener
  }).pipe(Scope.extend(hosting))

  /**
   * Starts the store if this node should host it, then connects. The hosting agent is a client like any other, so a
   * second node that tries to host finds the port taken and connects to the first.
   */
  const dial = Effect.gen(function* () {
    // Looked up on every try, because a name may begin to resolve only later, as a pod's does.
    const own = yield* ownAddress(numeric(endpoint.host))
    const shouldHost = !hosted && !admitted && (isHost ?? (own !== undefined || isOwnName(endpoint.host)))
    const busy = shouldHost ? Either.getOrUndefined(Either.flip(yield* Effect.either(host))) : undefined
    if (busy?.kind === "unreachable")
      return yield* new LinkError({ kind: "denied", reason: `it cannot be hosted here: ${busy.reason}` })
    const explain = ({ kind, reason }: LinkError) => {
      if (reason === wrongSecret) {
        const fix = `Set REGROUP_TOKEN to one value on every node, or copy the host's ~/.config/regroup/token to each, or give all --no-auth`
        return new LinkError({ kind, reason: `${reason}, which comes from ${secret.source}. ${fix}` })
      }
      if (busy === undefined || kind === "denied" || ++failedDials < maxDialsOfBusyPort)
        return new LinkError({ kind, reason })
      return new LinkError({ kind: "denied", reason: `its port is in use, and ${reason}. Choose another port` })
    }
    return yield* Effect.mapError(
      network.dial({ ...endpoint, host: (hosted && own) || endpoint.host }, secret.value),
      explain
    )
  })

  const joined = yield* joinJob(
    {
      store: yield* hostedStore(dial),
      network,
      endpoint: formatEndpoint(endpoint),
      secret: secret.value,
      durable: false,
      isHostedHere: () => hosted !== undefined,
      listener: () => (loopback === undefined || loopback === numeric(endpoint.host) ? hosted : undefined),
      interfaceFor: glooInterface,
      adviceOnLoss:
        "One node hosts this store, so the job ends when that node is lost or out of reach for --node-timeout. With --rdzv-backend etcd, a job can lose any node",
      causesIfUnreachable: [
        `the node that hosts the store${nodeRank === undefined ? "" : ", node rank 0,"} was not started`,
        "no node knows the endpoint as its own address (give one --rdzv-conf is_host=1)",
        `a firewall blocks port ${endpoint.port}`
      ]
    },
    settings
  )
  admitted = true
  return joined
})
