import { finalWords, isCasualtyText, timeoutIn } from "../../../../errors/signatures.js"
import type { Position } from "../../../../services/protocol/probe.js"
import type { RankState } from "../../engine/rule.js"
import type { Evidence } from "./evidence.js"

const placeOf = ({ groups }: Position) => groups.map(({ count, group }) => `${group}:${count}`).join()

/** Knows the casualties that caught their error and ended in a way of their own, which says nothing of a peer. */
export const makeStranded = () => {
  /** The error with which a peer's absence threw a rank out of an operation, until the rank enters another. */
  const thrown = new Map<number, { readonly words: string; readonly place: string }>()
  const totals = new Map<number, number>()

  return {
    update: (rank: number, position: Position): void => {
      const place = placeOf(position)
      const words = position.handling && finalWords(position.handling)
      if (words !== undefined && isCasualtyText(words)) thrown.set(rank, { words, place })
      else if (place !== "" && place !== thrown.get(rank)?.place) thrown.delete(rank)
      if (position.total === undefined) totals.delete(rank)
      else totals.set(rank, position.total)
    },

    /** The rank has a new process. */
    forget: (rank: number): void => {
      thrown.delete(rank)
      totals.delete(rank)
    },

    /** Makes a casualty of a rank that lost a peer, or that entered a collective which a departed peer never did. */
    reconsider: (evidence: Evidence, { handling }: RankState): Evidence => {
      const { error, rank } = evidence
      const byChoice = error._tag === "WorkerExitedError" ? error.signal === null : true
      if (evidence.casualty || !byChoice || ("hint" in error && error.hint !== undefined)) return evidence
      const exitedFrom = handling && error._tag === "WorkerExitedError" ? [finalWords(handling)] : []
      const words = thrown.get(rank)?.words ?? exitedFrom.find(isCasualtyText)
      if (words !== undefined) return { ...evidence, casualty: true, timeout: timeoutIn(words) }
      const own = totals.get(rank) ?? 0
      return [...totals.values()].some((total) => total < own) ? { ...evidence, casualty: true } : evidence
    }
  }
}
