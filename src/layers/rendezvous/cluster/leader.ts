import * as Effect from "effect/Effect"
import * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { AnyValue } from "../../../errors/fields.js"
import type { Attempt, Outcome } from "../../../services/Attempt.js"
import type { Journal, JournalEntry } from "../../../services/Journal.js"
import type { StopRequested, WorkerCommand, WorkerEvent, Workers } from "../../../services/WorkerGroup.js"
import { drain } from "../network/Network.js"
import type { ExpectedFollowers } from "./callers.js"
import { canGoOn, type Departures, makingWay, reconsider } from "./departures.js"
import { evictCulprit } from "./eviction.js"
import { available, namesOf, nodesLost } from "./membership.js"
import { makePeer, type Peer, type Relayed, sendToAll } from "./peer.js"
import type { Job, Member } from "./records.js"
import { failedCheckIn, type Role } from "./role.js"
import type { StoreSession } from "./storeSession.js"
import { makeThinning } from "./thinning.js"

/**
 * The wait after a worker's SIGKILL. If its whole node is being killed, the agent dies by then and the node is blamed.
 */
const killSpreadMillis = 100

const isKill = (outcome: Outcome) =>
  outcome._tag === "Failed" && outcome.error._tag === "WorkerExitedError" && outcome.error.signal === "SIGKILL"

const namedLeavers = 32

const forwardedTopics = ["hang", "silence", "progress", "loss", "memory", "world-size"]

/** The bytes of reports that may wait for the watchdog, and how often its queue is looked at when they do. */
const queuedReports = { bytes: 1024 * 1024, pollMillis: 50 }

const batchBytes = 8 * 1024 * 1024
const toJson = Schema.encodeSync(AnyValue)

/** Packs the ranks' results into few messages, none much larger than `batchBytes` or one rank's result. */
const inBatches = (results: ReadonlyArray<unknown>): Array<Extract<Relayed, { _tag: "Results" }>> => {
  const batches: Array<{ _tag: "Results"; ranks: Array<number>; values: Array<unknown> }> = []
  let room = 0
  for (const [rank, result] of results.entries()) {
    if (result === undefined) continue
    const value = toJson(result)
    const bytes = Buffer.byteLength(JSON.stringify(value))
    if (bytes > room) {
      batches.push({ _tag: "Results", ranks: [], values: [] })
      room = batchBytes
    }
    room -= bytes
    batches.at(-1)?.ranks.push(rank)
    batches.at(-1)?.values.push(value)
  }
  return batches
}

/** The role of an attempt's first member: runs the watchdog over the workers of every node, as one group. */
export const lead = Effect.fnUntraced(function* (
  session: StoreSession,
  job: Job,
  attempt: Attempt,
  self: Member,
  expected: ExpectedFollowers,
  journal: Journal["Type"]
): Effect.fn.Return<Role, never, Scope.Scope> {
  const events = yield* Mailbox.make<WorkerEvent>()
  const thinning = yield* makeThinning({
    forward: (event) => void events.unsafeOffer(event),
    window: queuedReports.bytes,
    renewal: Effect.delay(events.size, queuedReports.pollMillis).pipe(
      Effect.repeat({ until: (size) => Option.getOrElse(size, () => 0) <= 0 }),
      Effect.asVoid
    )
  })
  const nodes = yield* session.watchNodes
  const unfinished = new Map(job.members.map(({ id, size }) => [id, size]))
  const departures = { lost: new Map<string, string>(), signalled: new Map<string, string>(), unfit: new Set<string>() }
  let results: ReadonlyArray<unknown> = []
  let failedCheck: ReturnType<Role["failedCheck"]>
  let ending = false
  let isStopping = false

  const spares = () => available(job, nodes.value?.values() ?? []).filter(({ id }) => !unfinished.has(id))
  const known = (): Departures => ({ ...departures, spares: spares().length })
  const requestStop = (reason: StopRequested["reason"]) => events.offer({ _tag: "StopRequested", reason })

  const onEvent = (from: Member, event: WorkerEvent) => {
    if (event._tag === "Exited") {
      ending = true
      if (event.code === 0) unfinished.set(from.id, (unfinished.get(from.id) ?? 0) - 1)
    }
    if (from === self) failedCheck ??= failedCheckIn(event)
    if (failedCheckIn(event) !== undefined) departures.unfit.add(from.id)
    if (event._tag !== "StopRequested" || event.reason._tag !== "Interrupted")
      return Effect.sync(() => thinning.offer(event))
    departures.signalled.set(from.id, event.reason.signal)
    // A scheduler may signal every node. Beyond those that a request can name, only a change of course is news.
    const goesOn = !isStopping && canGoOn(job, known())
    if (isStopping || (goesOn && departures.signalled.size > namedLeavers)) return Effect.void
    isStopping = !goesOn
    return requestStop(goesOn ? makingWay(job, departures.signalled) : event.reason)
  }

  const whyNoLink = () => `it never connected to ${self.address}. If it is alive, see the firewalls and --local-addr`
  const peers = yield* Effect.forEach(job.members.slice(1), (member) =>
    makePeer(session, member, {
      receive: (message) => (message._tag === "Event" ? onEvent(member, message.event) : Effect.void),
      whyNoLink
    })
  )
  expected.set({ round: job.round, peers: new Map(peers.map((peer) => [peer.member.id, peer])) })

  // Without this, a hung job would be silent on every other node's console.
  const forwardWarning = (entry: JournalEntry) =>
    Effect.sync(() => {
      if (entry._tag !== "Notice" || entry.attempt !== attempt.number || !forwardedTopics.includes(entry.topic)) return
      sendToAll(peers, { _tag: "Warning", message: entry.message })
    })
  if (peers.length > 0) yield* Effect.forkScoped(Stream.runForEach(journal.events, forwardWarning))

  const isNeeded = ({ member }: Peer) => unfinished.get(member.id) !== 0
  const noteLoss = (peer: Peer) =>
    Effect.flatMap(peer.lost, ({ reason }) => {
      const { id } = peer.member
      if (!isNeeded(peer) || departures.lost.has(id)) return Effect.void
      departures.lost.set(id, reason)
      // One report ends the attempt, and `reconsider` names the rest.
      return departures.lost.size > 1
        ? Effect.void
        : events.offer({ _tag: "Faulted", error: nodesLost(job, [id], reason).error })
    })
  for (const peer of peers) yield* Effect.forkScoped(noteLoss(peer))

  // A node that dies before it has a link is missed by the store first.
  yield* nodes
    .until((registered) => {
      if (registered === undefined) return false
      const present = new Set([...registered.values()].map(({ id }) => id))
      const waiting = peers.filter((peer) => !peer.isAttached())
      for (const peer of waiting) {
        if (!present.has(peer.member.id)) peer.lose({ closed: false, reason: "it left before the attempt began" })
      }
      return waiting.length === 0
    })
    .pipe(Effect.forkScoped)

  if (job.members.length < job.terms.maxNodes) {
    yield* nodes
      .until(() => (ending || spares().length > 0) && spares())
      .pipe(
        Effect.flatMap((newcomers) => {
          const names = namesOf(newcomers, [...job.members, ...newcomers])
          return ending ? Effect.void : requestStop({ _tag: "Resized", reason: `${names} joined` })
        }),
        Effect.forkScoped
      )
  }

  /** Asks all peers for a heartbeat, and waits until each has answered or is lost. */
  const confirmPeers = (onLoss: (peer: Peer) => Effect.Effect<unknown>) =>
    Effect.forEach(
      peers,
      (peer) =>
        Effect.raceFirst(
          peer.confirm,
          Effect.zipRight(
            peer.lost,
            Effect.suspend(() => onLoss(peer))
          )
        ),
      {
        concurrency: "unbounded",
        discard: true
      }
    )

  const peerOfRank = attempt.nodes.flatMap(({ size }, place) => Array.from({ length: size }, () => peers[place - 1]))
  const route = (local: Workers) => (command: WorkerCommand) =>
    Effect.suspend(() => {
      const shares = new Map<Peer | undefined, Array<number>>()
      for (const rank of command.ranks) {
        const share = shares.get(peerOfRank[rank])
        if (share === undefined) shares.set(peerOfRank[rank], [rank])
        else share.push(rank)
      }
      for (const [peer, ranks] of shares) peer?.send({ _tag: "Command", command: { ...command, ranks } })
      const ranks = shares.get(undefined)
      return ranks === undefined ? Effect.void : local.command({ ...command, ranks })
    })

  return {
    peers,
    contacts: nodes.until((registered) => {
      const byId = new Map([...(registered?.values() ?? [])].map((node) => [node.id, node]))
      const found = job.members.flatMap(({ id }) => byId.get(id) ?? [])
      return (
        found.length === job.members.length && found.map(({ address, listener }) => ({ host: address, ...listener }))
      )
    }),
    failedCheck: () => failedCheck,
    // A member that answers has not left the attempt, and will not for most of a node timeout. If a needed one is lost,
    // a later attempt may have begun, so this never confirms.
    confirm: confirmPeers((peer) => (isNeeded(peer) ? Effect.never : Effect.void)),
    propose: Effect.fnUntraced(function* (local, judge) {
      yield* Effect.forkScoped(drain(local.events, (event) => onEvent(self, event)))
      const outcome = yield* judge.watch({ events, command: route(local) })
      ending = true
      if (outcome._tag === "Succeeded") results = outcome.results
      if (isKill(outcome) && peers.length > 0) yield* Effect.sleep(killSpreadMillis)
      if (outcome._tag === "Failed") yield* confirmPeers(noteLoss)
      thinning.flush()
      return evictCulprit(job, reconsider(job, outcome, known()), known())
    }),
    verdict: Effect.fnUntraced(function* (stored) {
      const verdict = yield* stored
      const succeeded = verdict.outcome._tag === "Succeeded"
      const messages = [...(succeeded ? inBatches(results) : []), { _tag: "Decided", verdict } as const]
      for (const message of messages) sendToAll(peers, message)
      if (!succeeded) return verdict
      // The process exits next, which would drop unsent messages. An answer proves that they have arrived.
      yield* confirmPeers(() => Effect.void)
      return { ...verdict, outcome: { _tag: "Succeeded", results } }
    })
  }
})
