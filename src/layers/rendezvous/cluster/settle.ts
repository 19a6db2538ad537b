import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import type { ChargedFailure, Failed, Verdict } from "../../../services/Attempt.js"
import { isCharged, type Judge } from "../../../services/Rendezvous.js"
import type { LocalWorkers } from "../../../services/WorkerGroup.js"
import { failureKey, lastCharge } from "./coordinator.js"
import { conclude, fatal, isRunning, nodesLost } from "./membership.js"
import { type Decision, type Job, stored } from "./records.js"
import type { Proposal, Role } from "./role.js"
import type { StoreSession } from "./storeSession.js"

/** etcd refuses a value above 1.5 MB, and every node gets a copy. */
const verdictBytes = 256 * 1024

/** The verdict as the store will hold it: without results, and with long texts cut in the middle until it fits. */
const abridge = (verdict: Verdict): Verdict => {
  if (verdict.outcome._tag === "Succeeded") return { ...verdict, outcome: { _tag: "Succeeded", results: [] } }
  const whole = stored.verdict.encode(verdict)
  let text = whole
  for (let keep = 8192; text.length > verdictBytes && keep >= 64; keep /= 2) {
    text = JSON.stringify(JSON.parse(whole), function (this: object, key, value: unknown) {
      if (key === "error" && "traceback" in this && JSON.stringify(value).length > keep) return undefined
      if (key === "stacks" && Array.isArray(value)) return value.slice(0, 16)
      return typeof value === "string" && value.length > 2 * keep
        ? `${value.slice(0, keep)} […] ${value.slice(-keep)}`
        : value
    })
  }
  return Option.getOrElse(stored.verdict.decode(text), () => verdict)
}

/** How many failures a node remembers between its decisions. If it needs more, it reads them from the store. */
const keptFailures = 32

/**
 * Tracks the failures that spent a restart and that this node's restart schedule has not yet been given. Any node may
 * have to decide, and its schedule must first catch up with the others' decisions.
 */
export const makeHistory = (session: StoreSession) => {
  let replayed = 0
  let seen: ReadonlyArray<ChargedFailure> = []
  const note = (job: Job) => {
    const charge = lastCharge(job)
    const isNext = replayed + seen.length === job.restarts - 1
    if (charge !== undefined && isNext && seen.length < keptFailures) seen = [...seen, charge]
  }
  const unreplayed = Effect.fnUntraced(function* (job: Job) {
    if (replayed + seen.length >= job.restarts) return seen
    const entries = yield* session.retrying(session.backend.store.list(session.settings.keys.failures))
    const values = new Map(entries.map(({ key, value }) => [key, value]))
    const keys = Array.from({ length: job.restarts - replayed }, (_, index) => failureKey(session, replayed + index))
    return keys.flatMap((key) => Option.toArray(stored.failure.decode(values.get(key))))
  })
  const markReplayed = (job: Job) => {
    replayed = job.restarts
    seen = []
  }
  return { note, unreplayed, markReplayed }
}
export type History = ReturnType<typeof makeHistory>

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

  const write = Effect.gen(function* () {
    const { leaving, outcome } = yield* proposal
    const unreplayed = isCharged(outcome) ? yield* history.unreplayed(job) : []
    if (!isRunning(view.value.job, round)) return
    const now = session.jobClock()
    const verdict = abridge(yield* judge.decide(outcome, unreplayed, now))
    if (isCharged(outcome)) history.markReplayed(job)
    const idsOf = (peers: Role["peers"]) => peers.map(({ member }) => member.id)
    const decision: Decision = {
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
  // The loss of the store is this node's own verdict: the others may still reach it, and go on.
  const alone = Effect.catchAll(session.failed, (error) => Effect.succeed(fatal(error)))
  const verdict = yield* role.verdict(decided).pipe(Effect.raceFirst(alone), Effect.raceFirst(defect))
  settled = true
  return verdict
})
