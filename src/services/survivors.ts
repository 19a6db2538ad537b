import { traitsOf } from "../errors/traits.js"
import type { Verdict } from "./Attempt.js"

/** `restart` replaces every rank after a failure. `in-place` replaces only the lost ones. */
export type RecoveryMode = "restart" | "in-place"

/** Whether a rank that can still be stopped may keep its memory for the next attempt. As a rule, a blamed one may not. */
export const survives = (rank: number, verdict: Verdict | undefined): boolean => {
  if (verdict === undefined || verdict.restartAfter === null || verdict.outcome._tag !== "Failed") return false
  const { error } = verdict.outcome
  return traitsOf(error).sparesBlamedRanks ?? !error.ranks.includes(rank)
}
