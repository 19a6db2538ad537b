import { traitsOf } from "../../../errors/traits.js"
import type { Failed, Outcome, Resized } from "../../../services/Attempt.js"
import { namesOf, nodesLost, ranksOf, sharesOf } from "./membership.js"
import type { Job } from "./records.js"
import type { Proposal } from "./role.js"

/** What the leader knows of the members, beyond what their ranks have said. All are by member id. */
export interface Departures {
  /** Why each was lost, in the order of the losses. A node whose ranks had all finished is no loss. */
  readonly lost: ReadonlyMap<string, string>
  /** The signal that asked each to stop. */
  readonly signalled: ReadonlyMap<string, string>
  /** The members whose devices failed the check. */
  readonly unfit: ReadonlySet<string>
  /** How many nodes wait for a place. */
  readonly spares: number
}

/** Whether enough nodes, and the store, remain once all these have gone. */
export const canGoOn = (job: Job, { lost, signalled, spares, unfit }: Departures): boolean => {
  const staying = job.members.filter(({ id }) => !lost.has(id) && !signalled.has(id) && !unfit.has(id))
  const losesStore = job.members.some(({ hostsStore, id }) => hostsStore && signalled.has(id))
  return !losesStore && staying.length + spares >= job.terms.minNodes
}

/** The outcome of an attempt that is stopped so that the signalled nodes can leave. */
export const makingWay = (job: Job, signalled: Departures["signalled"]): typeof Resized.Type => {
  const leavers = job.members.filter(({ id }) => signalled.has(id))
  return {
    _tag: "Resized",
    reason: `${namesOf(leavers, job.members)} got ${[...new Set(signalled.values())].join(", ")} and will leave`
  }
}

/** The ranks of a dying node, and their peers, often fail before its agent is missed. The node is the cause. */
const blameLoss = (job: Job, outcome: Failed, lost: Departures["lost"]): Failed => {
  const [reason] = lost.values()
  if (reason === undefined || outcome.retry === "never") return outcome
  const loss = nodesLost(job, [...lost.keys()], reason)
  if (traitsOf(outcome.error).node === "lost") return loss
  return { ...loss, notes: [...loss.notes, `Before that, ${outcome.error.message}`] }
}

/** Turns the watchdog's outcome, which knows of ranks only, into the job's. */
export const reconsider = (job: Job, watched: Outcome, departures: Departures): Proposal => {
  const { lost, signalled, unfit } = departures
  const outcome = watched._tag === "Failed" ? blameLoss(job, watched, lost) : watched
  const [signal] = signalled.values()
  if (outcome._tag === "Succeeded" || (outcome._tag === "Interrupted" && signal === undefined))
    return { outcome, leaving: [] }
  if (!canGoOn(job, departures)) {
    const kept = signal === undefined || outcome._tag === "Interrupted"
    return { outcome: kept ? outcome : { _tag: "Interrupted", signal }, leaving: [] }
  }
  const leaving = [...signalled.keys(), ...unfit]
  // A scheduler signals a node's ranks too, and the watchdog takes that for the end of the whole job.
  if (outcome._tag === "Interrupted") return { outcome: makingWay(job, signalled), leaving }
  if (outcome._tag === "Resized" || outcome.retry !== "policy") return { outcome, leaving }
  // A failure that leaves with its node cannot come again, so it spends no restart.
  const leavers = new Set(leaving)
  const shares = sharesOf(job.members).filter((_, place) => leavers.has(job.members[place]?.id ?? ""))
  const departing = new Set(shares.flatMap(ranksOf))
  const { ranks } = outcome.error
  const leavesWithNode =
    (traitsOf(outcome.error).node === "unfit" && unfit.size > 0) ||
    (ranks.length > 0 && ranks.every((rank) => departing.has(rank)))
  return { outcome: leavesWithNode ? { ...outcome, retry: "free" } : outcome, leaving }
}
