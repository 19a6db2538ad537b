import { traitsOf } from "../errors/traits.js"
import type { Outcome, Verdict } from "./Attempt.js"

/**
 * `restart` replaces every rank after a failure. `in-place` replaces only the lost ones, and runs the others' workers
 * again. `one-for-one` does not disturb the others at all; only `launch` and `start` have it.
 */
export type RecoveryMode = "restart" | "in-place" | "one-for-one"

/** Whether a rank that can still be stopped may keep its memory for the next attempt. As a rule, a blamed one may not. */
export const survives = (rank: number, verdict: Verdict | undefined): boolean => {
  if (verdict === undefined || verdict.restartAfter === null || verdict.outcome._tag !== "Failed") return false
  const { error } = verdict.outcome
  return traitsOf(error).sparesBlamedRanks ?? !error.ranks.includes(rank)
}

/** With one-for-one recovery: the ranks that start again after this outcome. Its casualties are those that fell. */
export const replacedAfter = (outcome: Outcome): ReadonlyArray<number> =>
  outcome._tag === "Failed" ? [...outcome.error.ranks, ...outcome.casualties] : []
