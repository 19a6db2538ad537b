import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import type * as Scope from "effect/Scope"
import type { JobError } from "../../../errors/job.js"
import type { Failed, Verdict } from "../../../services/Attempt.js"
import { isCharged, type Judge } from "../../../services/Rendezvous.js"
import { Shutdown } from "../../../services/Shutdown.js"
import type { LocalWorkers } from "../../../services/WorkerGroup.js"
import { abridge } from "./abridge.js"
import type { History } from "./history.js"
import { conclude, fatal, isRunning, nodesLost } from "./membership.js"
import { sendToAll } from "./peer.js"
import type { Decision, Job } from "./records.js"
import type { Proposal, Role } from "./role.js"
import type { StoreSession } from "./storeSession.js"

/** How long a node that was asked to stop waits for a verdict to be stored. Its workers' grace period is running. */
const stopPatienceMillis = 3000

const restartOf = (outcome: Failed): Verdict => ({ outcome, restartAfter: Duration.zero })

/** Waits for the round's one verdict, and writes it if this node is the first to have one. */
export const settle = Effect.fn("regroup.rendezvous.settle")(function* (
  session: StoreSession,
  job: Job,
  role: Role,
  history: History,
  workers: LocalWorkers,
  judge: Judge
): Effect.fn.Return<Verdict, never, Scope.Scope> {
  const { settings, timing, view } = session
  const { round } = job
  const proposal = yield* Deferred.make<Proposal>()
  const cutOff = () => nodesLost(job, [settings.id], "it was cut off from the other nodes and from the store")
  let settled = false
  let cause: JobError | undefined

  const write = Effect.gen(function* () {
    const { leaving, outcome, ...suspicion } = yield* proposal
    if (outcome._tag === "Failed") cause = outcome.error
    for (const peer of role.peers) peer.sayDeciding()
    const unreplayed = isCharged(outcome) ? yield* history.unreplayed(job) : []
    if (!isRunning(view.value.job, round)) return
    const now = session.jobClock()
    const verdict = abridge(yield* judge.decide(outcome, unreplayed, now))
    if (isCharged(outcome)) history.markReplayed(job)
    const idsOf = (peers: Role["peers"]) => peers.map(({ member }) => member.id)
    const decision: Decision = {
      ...{ moved: job.last?.moved, ...suspicion },
      round,
      verdict,
      dead: idsOf(role.peers.filter((peer) => peer.loss()?.closed)),
      leaving: [...leaving, ...idsOf(role.peers.filter((peer) => peer.hasLapsedThere()))]
    }
    for (let next = conclude(view.value.job, decision, now); next; next = conclude(view.value.job, decision, now)) {
      yield* session.replace(view.value, next)
    }
  })

  /**
   * Stops the workers of a node that is cut off, at once and without a verdict. The others go on without a node only
   * when both its link is lost and its lease has ended, and the node itself notices both a little sooner.
   */
  const fence = Effect.gen(function* () {
    while (session.isLeased() || !role.peers.some((peer) => peer.hasLapsed())) yield* Effect.sleep(timing.beat / 2)
    if (settled) return
    const lapsed = role.peers.filter((peer) => peer.hasLapsed())
    const [suspect] = lapsed.length < role.peers.length ? lapsed : lapsed.filter((peer) => peer.loss()?.closed)
    const outcome = suspect ? nodesLost(job, [suspect.member.id], suspect.loss()?.reason ?? "it fell silent") : cutOff()
    yield* Deferred.succeed(proposal, { outcome, leaving: [] })
    yield* workers.stop(restartOf(outcome), Duration.zero)
    for (const peer of role.peers) peer.close()
  })

  const decided = view.until(({ job: now }) => {
    if (now.round < round || isRunning(now, round)) return undefined
    if (now.last?.round === round) return now.last.verdict
    // This node was away for so long that the store has forgotten the verdict.
    return now.phase._tag === "Ended" && now.round === round ? now.phase.verdict : restartOf(cutOff())
  })

  const parts = yield* Effect.forEach(
    [Effect.flatMap(role.propose(workers, judge), (own) => Deferred.succeed(proposal, own)), write, fence],
    (part: Effect.Effect<unknown, never, Scope.Scope>) => Effect.forkScoped(part)
  )
  // A defect in any of these fibers must end the job, not leave it unwatched.
  const defect = Effect.zipRight(Fiber.joinAll(parts), Effect.never)

  /** The loss of the store is this node's own verdict: the others may still reach it, and go on. Not if it is read-only. */
  const alone = Effect.catchAll(session.failed, (error) =>
    Effect.sync(() => {
      const verdict = fatal(error, cause === undefined ? [] : [`Before that, ${cause.message}`])
      if (session.wasRefused()) sendToAll(role.peers, { _tag: "Decided", verdict: abridge(verdict) })
      return verdict
    })
  )

  const impatient = Effect.gen(function* () {
    const signal = yield* (yield* Shutdown).requested
    yield* Effect.raceAll([Effect.asVoid(proposal), ...role.peers.slice(0, 1).map((peer) => peer.deciding)])
    yield* Effect.sleep(stopPatienceMillis)
    if (!isRunning(view.value.job, round)) return yield* Effect.never
    yield* settings.warn(`stopping without a verdict, which the store at ${session.backend.endpoint} has not taken`)
    const verdict: Verdict = { outcome: { _tag: "Interrupted", signal }, restartAfter: null }
    return verdict
  })

  // Without a verdict the fence stays, since the others may come to go on without this node.
  const verdict = yield* role.verdict(decided).pipe(
    Effect.raceFirst(alone),
    Effect.tap(() => {
      settled = true
    }),
    Effect.raceFirst(impatient),
    Effect.raceFirst(defect)
  )
  return verdict
})
