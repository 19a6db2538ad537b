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
import { type Hello, makePeer, type Peer, type Relayed } from "./peer.js"
import type { Job, Member, Registration } from "./records.js"
import { failedCheckIn, type Role } from "./role.js"
import type { StoreSession } from "./storeSession.js"
import { makeThinning, type Thinning } from "./thinning.js"

/** Followers wait in order of node rank before they report a lost leader, so that one write is usually enough. */
const turnMillis = 50
const lastTurn = 20
/** Extra wait when the link is silent but open: the fault may be this node's, and the leader should report it first. */
const headStartMillis = 200

/** The bytes of reports that the leader is sent in each period: by all nodes, and by one at the least and at the most. */
const reports = { periodMillis: 500, all: 1024 * 1024, least: 1024, most: 256 * 1024 }

/**
 * The role of every member but the first: relays its workers' events to the leader, and the leader's commands to its
 * workers. It proposes an outcome only if the leader is lost.
 */
export const follow = Effect.fnUntraced(function* (
  session: StoreSession,
  job: Job,
  attempt: Attempt,
  leader: Member & { readonly listener: Registration["listener"] },
  journal: Journal["Type"]
): Effect.fn.Return<Role, never, Scope.Scope> {
  const { backend, settings, timing } = session
  const commands = yield* Mailbox.make<WorkerCommand>()
  const leaderVerdict = yield* Deferred.make<Verdict>()
  const results: Array<unknown> = Array.from({ length: attempt.worldSize })
  const endpoint = { host: leader.address, port: leader.listener.port }
  let failedCheck: ReturnType<Role["failedCheck"]>
  let lastProblem = "it does not answer"

  const receive = (message: Relayed) => {
    if (message._tag === "Results")
      for (const [index, rank] of message.ranks.entries()) results[rank] = message.values[index]
    if (message._tag === "Command") return commands.offer(message.command)
    // Shown but not recorded, because a shared run folder would get a copy from every node.
    if (message._tag === "Warning") return settings.warn(`${message.message} (more is shown on ${leader.host})`)
    return message._tag === "Decided" ? Deferred.succeed(leaderVerdict, message.verdict) : Effect.void
  }
  const whyNoLink = () =>
    `${settings.host} could not connect to it at ${formatEndpoint(endpoint)}: ${lastProblem}. If it is alive, see its firewall and --local-addr`
  const peer: Peer = yield* makePeer(session, leader, { receive, whyNoLink, beforeAnswer: () => thinning.flush() })
  // The leader answers once it has read all that came before, so a slow one is sent less.
  const thinning: Thinning = yield* makeThinning({
    forward: (event) => peer.send({ _tag: "Event", event }),
    window: Math.max(reports.least, Math.min(reports.most, reports.all / job.members.length)),
    renewal: Effect.zipRight(peer.confirm, Effect.sleep(reports.periodMillis))
  })

  const hello: typeof Hello.Type = { round: job.round, id: settings.id }
  yield* backend.network.dial(endpoint, linkSecret(backend, leader.listener.key)).pipe(
    Effect.tapError(({ kind, reason }) =>
      Effect.sync(() => {
        lastProblem = kind === "denied" ? `${reason} (see REGROUP_TOKEN)` : reason
        // The leader listened before it registered, so a refused connection means that it is gone.
        if (kind === "refused") peer.lose({ closed: true, reason: whyNoLink() })
      })
    ),
    Effect.retry(Schedule.spaced(timing.retry)),
    Effect.tap((link) => link.send(hello)),
    Effect.flatMap(peer.attach),
    Effect.forkScoped
  )

  const relay = (event: WorkerEvent) => {
    thinning.offer(event)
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
      const verdict = yield* Effect.raceFirst(leaderVerdict, stored)
      thinning.flush()
      if (verdict.outcome._tag !== "Succeeded") return verdict
      // The results come ahead of the verdict on the link, which the store may have overtaken.
      yield* Effect.raceFirst(leaderVerdict, peer.lost)
      return { ...verdict, outcome: { _tag: "Succeeded", results } }
    })
  }
})
