import { peerLossIn, timeoutIn } from "../../../../errors/signatures.js"
import type { RankState } from "../../engine/ranks.js"
import type { Evidence } from "./evidence.js"

/** How many collectives the rank's current process entered, where that is known exactly. */
const totalOf = ({ position }: RankState) => (position?.outdated ? undefined : position?.total)

/**
 * A casualty may catch its error and then end in a way that says nothing of a peer. This marks a rank as a casualty if
 * it had lost a peer, or had entered a collective that a departed peer never did.
 */
export const markIfStranded = (evidence: Evidence, from: RankState, ranks: ReadonlyArray<RankState>): Evidence => {
  const { error } = evidence
  const byChoice = error._tag === "WorkerExitedError" ? error.signal === null : true
  if (evidence.casualty || !byChoice || ("hint" in error && error.hint !== undefined)) return evidence
  const { peerLoss, suspect } = from.handling
  const words = peerLoss?.words ?? (error._tag === "WorkerExitedError" ? peerLossIn(suspect) : undefined)
  if (words !== undefined) return { ...evidence, casualty: true, timeout: timeoutIn(words) }
  const own = totalOf(from) ?? 0
  return ranks.some((other) => (totalOf(other) ?? own) < own) ? { ...evidence, casualty: true } : evidence
}
