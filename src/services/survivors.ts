import type { Verdict } from "./Attempt.js"

/** `restart` replaces every rank after a failure. `in-place` replaces only the lost ones. */
export type RecoveryMode = "restart" | "in-place"

/**
 * Whether a rank that can still be stopped may keep its memory for the next attempt. The ranks to blame may not,
 * except after a stream timeout: the rank that reports one is alive, and its device was most likely waiting for a peer.
 */
export const survives = (rank: number, verdict: Verdict | undefined): boolean => {
  if (verdict === undefined || verdict.restartAfter === null || verdict.outcome._tag !== "Failed") return false
  const { error } = verdict.outcome
  return error._tag === "StreamSyncTimeoutError" || !error.ranks.includes(rank)
}
