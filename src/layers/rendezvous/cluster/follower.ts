import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as Mailbox from "effect/Mailbox"
import * as Schedule from "effect/Schedule"
import type * as Scope from "effect/Scope"
import type { Attempt, Verdict } from "../../../services/Attempt.js"
import type { Journal } from "../../../services/Journal.js"
import type { WorkerCommand, WorkerEvent } from "../../../services/WorkerGroup.js"
import { drain, formatEndpoint } from "../network/Network.js"
import { linkSecret } from "./backend.js"
import { nodesLost } from "./membership.js"
import { type Hello, makePeer, type Relayed } from "./peer.js"
import type { Job, Member, Registration } from "./records.js"
import type { Session } from "./registration.js"
import { failedCheckIn, type Role } from "./role.js"

/** Followers take turns to report a lost leader, so that one write is usually enough. */
const turnMillis = 50
const lastTurn = 20
/** A leader that is silent only towards this node gets to name this node first. */
const headStartMillis = 200

/** Relays this node's workers to the leader, and speaks up only if the leader is lost. */
export const follow = Effect.fnUntraced(function* (
  session: Session,
  job: Job,
  attempt: Attempt,
  leader: Member & { readonly door: Registration["door"] },
  journal: Journal["Type"]
): Effect.fn.Return<Role, never, Scope.Scope> {
  const { backend, settings, timing } = session
  const commands = yield* Mailbox.make<WorkerCommand>()
  const told = yield* Deferred.make<Verdict>()
  const results: Array<unknown> = Array.from({ length: attempt.worldSize })
  const endpoint = { host: leader.address, port: leader.door.port }
  let failedCheck: ReturnType<Role["failedCheck"]>
  let obstacle = "it does not answer"

  const receive = (message: Relayed) => {
    if (message._tag === "Results")
      for (const [index, rank] of message.ranks.entries()) results[rank] = message.values[index]
    if (message._tag === "Command") return commands.offer(message.command)
    // Not into the journal, where a shared run folder would get a copy from every node.
    if (message._tag === "Warning") return settings.warn(`${message.message} (more is shown on ${leader.host})`)
    return message._tag === "Decided" ? Deferred.succeed(told, message.verdict) : Effect.void
  }
  const unlinked = () =>
    `${settings.host} could not connect to it at ${formatEndpoint(endpoint)}: ${obstacle}. If it is alive, see its firewall and --local-addr`
  const peer = yield* makePeer(session, leader, receive, unlinked)

  const hello: typeof Hello.Type = { round: job.round, id: settings.id }
  yield* backend.network.dial(endpoint, linkSecret(backend, leader.door.key)).pipe(
    Effect.tapError(({ kind, reason }) =>
      Effect.sync(() => {
        obstacle = kind === "denied" ? `${reason} (see REGROUP_TOKEN)` : reason
        // It listened before it registered, so there is no point in waiting for it to begin.
        if (kind === "refused") peer.lose({ closed: true, reason: unlinked() })
      })
    ),
    Effect.retry(Schedule.spaced(timing.retry)),
    Effect.tap((link) => link.send(hello)),
    Effect.flatMap(peer.attach),
    Effect.forkScoped
  )

  const relay = (event: WorkerEvent) => {
    peer.send({ _tag: "Event", event })
    failedCheck ??= failedCheckIn(event)
    if (event._tag !== "Started") return Effect.void
    // This node's run folder may be its own, and should say how its ranks started.
    return journal.record({
      _tag: "RankStarted",
      attempt: attempt.number,
      rank: event.rank,
      pid: event.pid,
      warm: event.warm
    })
  }

  return {
    peers: [peer],
    confirm: peer.confirm,
    failedCheck: () => failedCheck,
    propose: Effect.fnUntraced(function* (workers) {
      yield* Effect.forkScoped(drain(workers.events, relay))
      yield* Effect.forkScoped(drain(commands, workers.command))
      const { closed, reason } = yield* peer.lost
      yield* Effect.sleep(Math.min(attempt.nodeRank - 1, lastTurn) * turnMillis + (closed ? 0 : headStartMillis))
      return { outcome: nodesLost(job, [leader.id], reason), leaving: [] }
    }),
    verdict: Effect.fnUntraced(function* (stored) {
      const verdict = yield* Effect.raceFirst(told, stored)
      if (verdict.outcome._tag !== "Succeeded") return verdict
      // The results come ahead of the verdict on the link, which the store may have overtaken.
      yield* Effect.raceFirst(told, peer.lost)
      return { ...verdict, outcome: { _tag: "Succeeded", results } }
    })
  }
})
