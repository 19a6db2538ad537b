import type { Attempt, Outcome } from "../../../services/Attempt.js"
import { replacedAfter } from "../../../services/survivors.js"
import type { WorkerEvent } from "../../../services/WorkerGroup.js"
import { initialRanks, type MutableRank, rankNumbers } from "./ranks.js"

/** With one-for-one recovery most ranks outlive an attempt, and so the next watch goes on where this one stopped. */
export interface Handover {
  readonly outcome: Outcome
  readonly ranks: ReadonlyArray<MutableRank>
  /** The time at which it stopped. */
  readonly now: number
  /** The events that came once it had its outcome. */
  readonly unheard: ReadonlyArray<WorkerEvent>
}

/** Where a job's watches leave the handover for one another. */
export interface OneForOne {
  last: Handover | undefined
}

/** The ranks of an attempt, and the events that it begins with. */
export const takeOver = (
  attempt: Attempt,
  last: Handover | undefined
): { readonly ranks: ReadonlyArray<MutableRank>; readonly unheard: ReadonlyArray<WorkerEvent> } => {
  const fresh = initialRanks(attempt)
  if (last === undefined) return { ranks: fresh, unheard: [] }
  const replaced = replacedAfter(last.outcome)
  const ranks = fresh.map((state) => (replaced.includes(state.rank) ? undefined : last.ranks[state.rank]) ?? state)
  // Were a casualty's restart to excuse further ones, ranks could bring one another down for ever at no cost.
  if (last.outcome._tag !== "Failed" || last.outcome.retry !== "free") {
    for (const state of ranks) state.outlivedPeer ||= state.started !== undefined
  }
  const stillMatters = (event: WorkerEvent) => {
    if (event._tag === "StopRequested") return event.reason._tag !== "Resized"
    // The group tries every failed start again.
    return event._tag !== "Faulted" && !replaced.includes(event.rank)
  }
  return { ranks, unheard: last.unheard.filter(stillMatters) }
}

/** No rank is stopped for another's failure, so the only casualties are those that have failed themselves. */
export const withFallen = (outcome: Outcome, ranks: ReadonlyArray<MutableRank>): Outcome =>
  outcome._tag === "Failed"
    ? {
        ...outcome,
        casualties: rankNumbers(ranks.filter(({ failed, rank }) => failed && !outcome.error.ranks.includes(rank)))
      }
    : outcome
