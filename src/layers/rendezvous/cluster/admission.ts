import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { RendezvousRefusedError, StoreLostError } from "../../../errors/cluster.js"
import { formatDuration } from "../../../errors/format.js"
import { WorkerGroupStartupTimeoutError } from "../../../errors/worker.js"
import { protocolVersion } from "../../../services/Protocol.js"
import type { NodeClock } from "../../platform/nodeClock.js"
import { type Entry, StoreError } from "../store/Store.js"
import { type Backend, linkSecret, type NodeSettings } from "./backend.js"
import { disagreement, newJob, reachable } from "./membership.js"
import { type Job, type Registration, stored } from "./records.js"
import { timingOf } from "./timing.js"

/* A node's first steps: it finds the live job with its id, or starts one, and registers in it. */

/** The supervisor process of one node. */
export interface Agent {
  readonly backend: Backend
  readonly settings: NodeSettings
  readonly clock: NodeClock
}

/** The job in which a node has registered, with its registration and lease. */
export interface Admission {
  readonly job: Job
  readonly self: Registration
  readonly lease: string
  /** When the lease was asked for, on this node's clock. It cannot have begun earlier. */
  readonly leasedAt: number
}

const warnAfter = 10_000
const mentionMillis = 1000

const refused = (reason: string) => new RendezvousRefusedError({ ranks: [], reason })
const retryLater = (reason: string) => new StoreError({ kind: "unavailable", reason })

/** The key of a node's registration. A node rank has one key, so that the store itself refuses a second holder. */
export const registrationKey = ({ keys }: NodeSettings, instance: string, { id, nodeRank }: Registration): string =>
  `${keys.nodes(instance)}${nodeRank === undefined ? id : `rank-${nodeRank}`}.`

/**
 * Registers under a new lease. If another node holds this node rank and answers, this one is refused. If it does not
 * answer it may be dead, so the error is one that the caller retries.
 */
export const register = Effect.fnUntraced(function* (
  { backend, clock, settings }: Agent,
  instance: string,
  self: Registration
) {
  const { network, store } = backend
  const key = registrationKey(settings, instance, self)
  const leasedAt = clock.now()
  const lease = yield* store.grant(settings.terms.nodeTimeout)
  const put = (ifRevision: number) => store.put(key, stored.registration.encode(self), { lease, ifRevision })
  if (yield* put(0)) return { lease, leasedAt }

  const [entry] = yield* store.list(key)
  const holder = Option.getOrUndefined(stored.registration.decode(entry?.value))
  // An earlier try may have been applied although it seemed to fail.
  if ((entry === undefined || holder?.id === self.id) && (yield* put(entry?.revision ?? 0))) return { lease, leasedAt }
  yield* store.revoke(lease)
  if (holder === undefined || holder.id === self.id) return yield* retryLater("this node's registration was not taken")

  const taken = `node rank ${self.nodeRank} is already held by ${holder.host} (pid ${holder.pid})`
  const host = reachable(holder.address, self.storeAddress)
  const connect = network.dial({ host, port: holder.listener.port }, linkSecret(backend, holder.listener.key))
  if (yield* Effect.isSuccess(Effect.scoped(connect)))
    return yield* refused(`${taken}. Give each node its own --node-rank`)
  return yield* retryLater(`${taken}, which does not answer`)
})

export const findOrCreateJob = Effect.fn("regroup.rendezvous.enter")(function* (
  agent: Agent,
  listener: Registration["listener"]
) {
  const { backend, clock, settings } = agent
  const { store } = backend
  const { keys, terms } = settings
  const began = clock.now()
  let abandoned: { readonly revision: number; readonly since: number } | undefined
  let lastProblem = "it does not answer"
  let readOnlySince: number | undefined

  const describeSelf = (): Registration => ({
    id: settings.id,
    host: settings.host,
    pid: settings.pid,
    address: settings.address ?? store.route()?.local ?? "127.0.0.1",
    storeAddress: store.route()?.remote ?? "127.0.0.1",
    listener,
    role: settings.role,
    nodeRank: settings.nodeRank,
    hostsStore: backend.isHostedHere() || undefined,
    offer: "none"
  })

  const admit = (job: Job) => {
    const self = describeSelf()
    return Effect.map(register(agent, job.instance, self), (leased): Admission => ({ job, self, ...leased }))
  }

  /** Creates the job's record. The node registers first, so that nobody takes the new record for an abandoned one. */
  const createJob = Effect.fnUntraced(function* (ifRevision: number) {
    const admission = yield* admit(newJob(settings.id, settings.runName, terms))
    if (yield* store.put(keys.job, stored.job.encode(admission.job), { ifRevision })) return admission
    yield* store.revoke(admission.lease)
    return undefined
  })

  const isAlive = (instance: string, entries: ReadonlyArray<Entry>) =>
    entries.some(({ key }) => key === keys.coordinator(instance))
      ? Effect.succeed(true)
      : Effect.map(store.list(keys.nodes(instance)), (nodes) => nodes.length > 0)

  /** Only this node knows that its settings do not fit, and its console may be where nobody looks. */
  const mentionRefusal = (instance: string, { reason }: RendezvousRefusedError) =>
    Effect.gen(function* () {
      const lease = yield* store.grant(terms.nodeTimeout)
      const note = stored.refusal.encode({ refused: settings.host, reason })
      yield* store.put(`${keys.nodes(instance)}refused`, note, { lease })
      yield* store.revoke(lease)
    }).pipe(Effect.timeout(mentionMillis), Effect.ignore)

  const enter = (version: number, job: Job | undefined) => {
    if (job === undefined) {
      const versions = `it speaks protocol version ${protocolVersion}, and the job ${version}`
      return Effect.fail(refused(`${versions}. Install the same release of Regroup on every node`))
    }
    const reason = disagreement(job.terms, terms)
    return reason === undefined ? admit(job) : Effect.fail(refused(reason))
  }

  const tryOnce = Effect.gen(function* () {
    const entries = yield* store.list(keys.watched)
    const entry = entries.find(({ key }) => key === keys.job)
    if (entry === undefined) return yield* createJob(0)
    const envelope = Option.getOrUndefined(stored.envelope.decode(entry.value))
    if (envelope === undefined) return yield* refused(`the key ${keys.job} in the store was not written by Regroup`)
    const job = envelope.version === protocolVersion ? Option.getOrUndefined(stored.job.decode(entry.value)) : undefined

    if (job?.phase._tag === "Ended") {
      return yield* backend.durable ? createJob(entry.revision) : retryLater("the job that it served has ended")
    }
    if (!(yield* isAlive(envelope.instance, entries))) {
      if (abandoned?.revision !== entry.revision) abandoned = { revision: entry.revision, since: clock.now() }
      // The old job's nodes may still be training, cut off from the store, until their own store timeout.
      const wait = job?.phase._tag === "Running" ? job.terms.storeTimeout : 0
      if (clock.now() - abandoned.since >= wait) return yield* createJob(entry.revision)
      return yield* retryLater(
        `an earlier job with this id never ended, and its nodes get ${formatDuration(wait)} to show up`
      )
    }
    abandoned = undefined
    return yield* Effect.tapError(enter(envelope.version, job), (error) =>
      error._tag === "StoreError" ? Effect.void : mentionRefusal(envelope.instance, error)
    )
  })

  /** Fails unless the error may pass. */
  const endure = Effect.fnUntraced(function* ({ kind, reason }: StoreError) {
    lastProblem = reason
    if (kind === "denied" || kind === "tooLarge")
      return yield* refused(`the store at ${backend.endpoint} cannot be used: ${reason}`)
    readOnlySince = kind === "readOnly" ? (readOnlySince ?? clock.now()) : undefined
    if (readOnlySince === undefined || clock.now() - readOnlySince < terms.storeTimeout) return
    return yield* new StoreLostError({
      ranks: [],
      endpoint: backend.endpoint,
      reason: `it has refused this node for ${formatDuration(terms.storeTimeout)} (store_timeout): ${reason}`
    })
  })

  const keepTrying = Effect.gen(function* () {
    for (let pause = 20; ; pause = Math.min(2 * pause, timingOf(terms.nodeTimeout).retry)) {
      const admission = yield* Effect.catchTag(tryOnce, "StoreError", (error) =>
        endure(error).pipe(Effect.zipRight(Effect.sleep(pause)), Effect.as(undefined))
      )
      if (admission !== undefined) return admission
    }
  })

  const giveUp = Effect.gen(function* () {
    if (settings.startupTimeout > warnAfter) {
      yield* clock.reach(() => began + warnAfter)
      yield* settings.warn(`still waiting for the rendezvous store at ${backend.endpoint}: ${lastProblem}`)
    }
    yield* clock.reach(() => began + settings.startupTimeout)
    return yield* new WorkerGroupStartupTimeoutError({
      ranks: [],
      phase: "startup",
      numWorkers: 0,
      missing: `${settings.host} came, but could not join the others through the store at ${backend.endpoint}: ${lastProblem}`,
      likelyCauses: backend.causesIfUnreachable,
      timeout: Duration.millis(settings.startupTimeout)
    })
  })

  return yield* Effect.raceFirst(keepTrying, giveUp)
})
