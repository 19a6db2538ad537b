import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Layer from "effect/Layer"
import type * as Scope from "effect/Scope"
import { RendezvousRefusedError } from "../../../errors/cluster.js"
import { formatDuration } from "../../../errors/format.js"
import type { JobError } from "../../../errors/job.js"
import type { Attempt } from "../../../services/Attempt.js"
import type { Placement } from "../../../services/Devices.js"
import { Journal } from "../../../services/Journal.js"
import { type Membership, Rendezvous } from "../../../services/Rendezvous.js"
import { Shutdown } from "../../../services/Shutdown.js"
import { makeNodeClock } from "../../platform/nodeClock.js"
import type { Listener } from "../network/Network.js"
import { findOrCreateJob } from "./admission.js"
import { type Backend, linkSecret, type NodeSettings } from "./backend.js"
import { acceptCallers, type Callers, channelHello } from "./callers.js"
import { coordinate } from "./coordinator.js"
import { follow } from "./follower.js"
import { makeHistory } from "./history.js"
import { lead } from "./leader.js"
import { end, fatal, isRunning, nodesLost, ranksOf, shareOfRole, sharesOf } from "./membership.js"
import { type Job, stored } from "./records.js"
import type { Role } from "./role.js"
import { settle } from "./settle.js"
import { firstStaying, speaksOfVerdict } from "./speaker.js"
import { startupTimeout } from "./startupTimeout.js"
import { openStoreSession, type StoreSession, toNodes } from "./storeSession.js"
import { timingOf } from "./timing.js"

/*
 * The `Rendezvous` of a job on several nodes. Each node runs one agent, which registers in the store, offers its
 * workers for the next attempt, and then leads or follows that attempt.
 */

/**
 * A node's handle on the job that it has joined. The names are known before the journal, which needs them, is built.
 */
export interface JoinedJob {
  /** The same on all nodes, and new each time that a job id is used. */
  readonly instance: string
  /** The first node's name for the run. */
  readonly runName: string
  readonly layer: Layer.Layer<Rendezvous, never, Journal>
}

const noticeAfter = 5000
const leaveTimeoutMillis = 1000

/**
 * Revokes this node's lease, so that nobody waits for it to expire. The last node to leave a running attempt also ends
 * the job, which frees its id.
 */
const leave = Effect.fnUntraced(
  function* ({ backend: { store }, lease, settings, view }: StoreSession) {
    yield* store.revoke(lease())
    const { job, revision } = view.value
    if (job.phase._tag !== "Running" || !job.members.some(({ id }) => id === settings.id)) return
    if ((yield* store.list(settings.keys.nodes(job.instance))).length > 0) return
    const { error } = nodesLost(job, [settings.id], "its agent was stopped")
    yield* store.put(settings.keys.job, stored.job.encode(end(job, fatal(error))), { ifRevision: revision })
  },
  Effect.timeout(leaveTimeoutMillis),
  Effect.interruptible,
  Effect.ignore
)

const makeRendezvous = Effect.fnUntraced(function* (
  session: StoreSession,
  { channels, followers }: Callers,
  own: Listener
) {
  const { backend, clock, settings, view } = session
  const journal = yield* Journal
  const history = makeHistory(session)
  const notice = (message: string) => journal.record({ _tag: "Notice", level: "info", topic: "rendezvous", message })
  const interfaceFor = yield* Effect.cachedFunction(backend.interfaceFor)
  // Scripts expect PyTorch's store on the port that the launcher was given, as under torchrun.
  const torchListener = backend.listener?.() ?? own
  let offerCount = 0
  let isSpare = false
  let latest: { readonly round: number; readonly role: Role } | undefined
  /** Whether this node tells of its last attempt, and whether the job goes on after that. */
  let voice = { speaks: false, goesOn: true }

  const ended = view.until(({ job }) => job.phase._tag === "Ended" && job.phase.verdict)

  /**
   * Runs while this node waits for an attempt: says why it waits, and ends the job for all nodes if too few are ready
   * within the startup timeout.
   */
  const superviseWait = Effect.gen(function* () {
    const { job } = yield* view.until((now) => now.job.phase._tag !== "Ended" && now.revision !== 0 && now)
    const movedOn = view.until((now) => now.job.round !== job.round || now.job.phase._tag !== job.phase._tag)
    const began = clock.now() + Duration.toMillis(job.last?.verdict.restartAfter ?? 0)
    const waitAsSpare = Effect.gen(function* () {
      if (isSpare || job.members.length < job.terms.maxNodes || job.members.some(({ id }) => id === settings.id)) return
      isSpare = true
      yield* notice(`the job has all its ${job.terms.maxNodes} nodes, so this one waits as a spare`)
    })
    const waitForOthers = Effect.gen(function* () {
      if (settings.startupTimeout > noticeAfter) {
        yield* clock.reach(() => began + noticeAfter)
        const limit = Number.isFinite(settings.startupTimeout)
          ? `, for up to ${formatDuration(settings.startupTimeout)}`
          : ""
        yield* notice(`waiting at ${backend.endpoint} until ${job.terms.minNodes} nodes are ready${limit}`)
      }
      yield* clock.reach(() => began + settings.startupTimeout)
      const entries = yield* session.retrying(
        "been able to read it",
        backend.store.list(settings.keys.nodes(job.instance))
      )
      const seen = view.value
      if (seen.job.phase._tag !== "Gathering" || seen.job.round !== job.round) return
      yield* session.replace(seen, end(job, fatal(startupTimeout(job, entries.flatMap(toNodes), settings))))
    })
    yield* Effect.raceFirst(
      movedOn,
      Effect.zipRight(job.phase._tag === "Running" ? waitAsSpare : waitForOthers, Effect.never)
    )
  }).pipe(Effect.forever)

  /** Takes this node's role in an attempt that has it as a member, or gives `undefined` if the attempt is over. */
  const enterAttempt = Effect.fnUntraced(function* (job: Job, nodeRank: number) {
    const [leader, self] = [job.members[0], job.members[nodeRank]]
    const nodes = sharesOf(job.members)
    const share = nodes[nodeRank]
    session.useOffer()
    isSpare = false
    history.note(job)
    // The round may be over before this node has heard that it began.
    if (job.phase._tag !== "Running" || !leader || !self || !share) return undefined
    const { masterPort, torchStorePort } = job.phase
    const worldSize = nodes.reduce((sum, { size }) => sum + size, 0)
    const attempt: Attempt = {
      runId: settings.jobId,
      number: job.attempt,
      restarts: job.restarts,
      worldSize,
      nodes,
      nodeRank,
      ranks: ranksOf(share),
      role: shareOfRole(job.members, nodeRank),
      master: { address: leader.address, port: masterPort },
      serveTorchStore:
        torchStorePort === undefined
          ? undefined
          : Effect.fnUntraced(function* (onRefusal) {
              if (nodeRank === 0 && torchListener.serveTorchStore)
                yield* torchListener.serveTorchStore({ worldSize, onRefusal })
              return { port: torchStorePort, fallbackPort: masterPort }
            })
    }
    const role = yield* nodeRank === 0
      ? lead(session, job, attempt, self, followers, journal)
      : follow(session, job, attempt, { ...leader, listener: job.phase.listener }, journal)
    latest = { round: job.round, role }
    voice = { speaks: nodeRank === 0, goesOn: false }
    const networkInterface = nodes.length > 1 ? yield* interfaceFor(self.address) : undefined
    const membership: Membership = {
      attempt: { ...attempt, networkInterface, confirm: role.confirm },
      settle: (workers, judge) =>
        Effect.tap(settle(session, job, role, history, workers, judge), (verdict) => {
          voice = { speaks: speaksOfVerdict(nodeRank, role, verdict), goesOn: verdict.restartAfter !== null }
        })
    }
    return membership
  })

  /**
   * Fails with this node's failed device check, or the failure for which it was evicted, if the job goes on without it.
   * A node that hosts the store first waits for the job to end. If it was evicted, it then gives the job's verdict, as a
   * spare does.
   */
  const leaveIfAtFault = Effect.gen(function* () {
    const { evicted, verdict } = view.value.job.last ?? {}
    const eviction = evicted === settings.id && verdict?.outcome._tag === "Failed" ? verdict.outcome.error : undefined
    const [round, fault] = [latest?.round, latest?.role.failedCheck() ?? eviction]
    if (round === undefined || fault === undefined) return
    const { last } = yield* view.until(({ job }) => !isRunning(job, round) && job)
    if (last?.round === round && !last.leaving.includes(settings.id)) return
    if (!backend.isHostedHere())
      return yield* Effect.zipRight(notice("this node leaves, and the job goes on without it"), Effect.fail(fault))
    session.offer("withdrawn")
    yield* notice("this node runs no more workers, and stays only to host the store")
    const jobsVerdict = yield* ended
    return fault === eviction ? jobsVerdict : yield* fault
  })

  /** A scheduler stops all nodes at once. One without workers would be gone first, and its store with it. */
  const outlastSaves = Effect.gen(function* () {
    const { job } = view.value
    const isIdle = job.phase._tag === "Running" && !job.members.some(({ id }) => id === settings.id)
    if (!isIdle || !backend.isHostedHere()) return
    const over = Effect.raceFirst(
      view.until((now) => !isRunning(now.job, job.round)),
      (yield* Shutdown).hurried
    )
    // This fiber is being interrupted, so another must do the waiting.
    yield* Fiber.await(yield* Effect.fork(Effect.interruptible(Effect.timeout(over, settings.shutdownTimeout))))
  })

  /** Offers this node's workers until an attempt includes them or the job ends. */
  const awaitAttempt = Effect.fnUntraced(function* (
    { firstRank, workers, worldSize }: Placement,
    prepare: Effect.Effect<void>
  ) {
    // The verdict may have come from the leader, ahead of the store's word.
    if (latest !== undefined && isRunning(view.value.job, latest.round)) yield* session.catchUp(view.value)
    const verdict = yield* leaveIfAtFault
    if (verdict !== undefined) return verdict
    // `prepare` is cut short if the running attempt ends, since the other nodes would then be waiting for this one.
    const stopped = view.until(({ job }) => job.phase._tag !== "Running")
    if (offerCount === 0 && view.value.job.phase._tag === "Running") yield* Effect.raceFirst(prepare, stopped)
    const masterPort = yield* backend.network.freePort
    for (;;) {
      session.offer({
        serial: ++offerCount,
        size: workers.length,
        firstRank,
        worldSize,
        firstAttempt: journal.firstAttempt,
        masterPort,
        torchStorePort: torchListener.serveTorchStore && torchListener.port
      })
      const isOurs = (held: { readonly id: string; readonly serial: number }) =>
        held.id === settings.id && held.serial === offerCount
      const isAnswer = ({ members, phase, spent }: Job) =>
        phase._tag === "Ended" || members.some(isOurs) || spent.some(isOurs)
      const job = yield* Effect.raceFirst(
        view.until((now) => isAnswer(now.job) && now.job),
        superviseWait
      )
      if (job.phase._tag === "Ended") return job.phase.verdict
      const membership = yield* enterAttempt(job, job.members.findIndex(isOurs))
      if (membership !== undefined) return membership
    }
  })

  return Rendezvous.of({
    join: (placement, prepare) =>
      Effect.raceFirst(awaitAttempt(placement, prepare), session.failed).pipe(
        Effect.onInterrupt(() => outlastSaves),
        Effect.withSpan("regroup.rendezvous.join", { captureStackTrace: false })
      ),
    speaksOf: (news) => {
      const { coordinator, job } = view.value
      if (news === "verdict" || !voice.goesOn) return voice.speaks
      return (job.round === 0 ? coordinator?.value : firstStaying(job)) === settings.id
    },
    channels: {
      contacts: Effect.suspend(() => latest?.role.contacts ?? Effect.never),
      open: ({ key, ...endpoint }) =>
        Effect.tap(backend.network.dial(endpoint, linkSecret(backend, key)), (link) => link.send(channelHello)),
      accepted: channels
    }
  })
})

/** Finds or starts the job, and keeps this node in it until the scope closes. */
export const joinJob = Effect.fnUntraced(function* (
  backend: Backend,
  settings: NodeSettings
): Effect.fn.Return<JoinedJob, JobError, Scope.Scope> {
  const timing = timingOf(settings.terms.nodeTimeout)
  const agent = { backend, settings, clock: yield* makeNodeClock(timing.beat) }
  const listener = yield* Effect.mapError(
    backend.network.listen(0, linkSecret(backend, settings.key)),
    ({ reason }) => new RendezvousRefusedError({ ranks: [], reason: `it cannot listen for the other nodes: ${reason}` })
  )
  const callers = yield* acceptCallers(listener, timing.lost)
  const admission = yield* findOrCreateJob(agent, { port: listener.port, key: settings.key })
  // Added before the session opens, so that it runs after the session's fibers end: they would register again.
  let session: StoreSession | undefined
  yield* Effect.addFinalizer(() => (session === undefined ? Effect.void : leave(session)))
  session = yield* openStoreSession(agent, admission)
  yield* Effect.forkScoped(coordinate(session))
  const { instance, name } = admission.job
  return { instance, runName: name, layer: Layer.effect(Rendezvous, makeRendezvous(session, callers, listener)) }
})
