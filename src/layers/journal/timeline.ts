import * as Duration from "effect/Duration"
import type { Outcome } from "../../services/Attempt.js"
import type { JournalEntry } from "../../services/Journal.js"

export const phases = [
  "training",
  "redoing",
  "diverged",
  "starting",
  "detecting",
  "tearingDown",
  "waiting",
  "unknown"
] as const
export type Phase = (typeof phases)[number]

/** A stretch of the run, in milliseconds since the epoch. */
export interface Stretch {
  readonly phase: Phase
  readonly from: number
  readonly to: number
  readonly attempt?: number | undefined
}

/** The moments of one attempt that divide its time. */
interface Moments {
  readonly attempt: number
  readonly startedAt: number
  readonly worldSize: number
  /** It began while another job was running, so the attempts before it may go on. */
  readonly concurrent: boolean
  /** The highest step of the attempts before it. */
  readonly target: number
  /** Whether this journal has its ranks' events, which only the leading node's does. */
  watched: boolean
  readyAt?: number
  progressAt?: number
  /** The latest step below `target`, and when `target` was reached again. */
  behind?: { readonly step: number; readonly at: number }
  caughtUpAt?: number
  /** The step that it began at, where that is known, and the highest that it reported. */
  from?: number
  reached?: number
  /** A hang was warned of, and nothing has moved since. */
  stalled: boolean
  /** Since when the loss has not been finite, unless it recovered. */
  divergedAt?: number | undefined
  firstFailureAt?: number
  faultAt?: number
  decidedAt?: number
  succeeded?: boolean
  endedAt?: number
  lastAt: number
}

/** When the job stopped doing useful work, if that was before the verdict. */
const faultTime = (moments: Moments, outcome: Outcome, at: number): number => {
  const lastProgress = moments.progressAt ?? moments.readyAt ?? at
  if (outcome._tag === "Succeeded") return at
  if (outcome._tag !== "Failed") return moments.stalled || ("hang" in outcome && outcome.hang) ? lastProgress : at
  const { error } = outcome
  if ("elapsed" in error) return at - Duration.toMillis(error.elapsed)
  const crash = error._tag === "UserExceptionWithTraceback" || error._tag === "WorkerExitedError"
  return crash && !moments.stalled ? (moments.firstFailureAt ?? at) : lastProgress
}

/** Divides a run's time among the phases. It keeps a few numbers for each attempt, and nothing else. */
export class Timeline {
  private readonly attempts = new Map<number, Moments>()
  private highestStep = -Infinity
  private everReady = false
  /** Lost steps can be told from new ones only if the workers report their steps. */
  knowsSteps = false
  startedAt: number | undefined
  lastAt = 0
  largestSize = 0

  apply(entry: JournalEntry): void {
    const { at } = entry
    this.startedAt ??= at
    this.lastAt = Math.max(this.lastAt, at)
    if (entry._tag === "JobEnded" && entry.status === "succeeded") this.highestStep = -Infinity
    if (entry._tag === "AttemptStarted" && !this.attempts.has(entry.attempt)) {
      const { attempt, concurrent = false, worldSize } = entry
      this.largestSize = Math.max(this.largestSize, worldSize)
      this.attempts.set(attempt, {
        attempt,
        worldSize,
        concurrent,
        startedAt: at,
        lastAt: at,
        target: concurrent ? -Infinity : this.highestStep,
        watched: false,
        stalled: false
      })
    }
    const moments = "attempt" in entry && entry.attempt !== undefined ? this.attempts.get(entry.attempt) : undefined
    if (moments === undefined) return
    moments.lastAt = at
    if (entry._tag === "AttemptEnded") moments.endedAt = at
    if (entry._tag === "CheckpointResumed" || entry._tag === "SnapshotResumed") moments.from = entry.step
    if (entry._tag === "Reported" && entry.step !== undefined) {
      if (moments.reached === undefined && entry.step <= 1) moments.from ??= 0
      moments.reached = Math.max(moments.reached ?? entry.step, entry.step)
    }
    if (moments.decidedAt !== undefined) return
    switch (entry._tag) {
      case "RankStarted":
        moments.watched ||= entry.rank === 0
        return
      case "AttemptReady":
      case "CheckpointCommitted":
        this.progress(moments, at)
        return
      case "Reported":
        this.progress(moments, at)
        if (entry.step !== undefined) this.step(moments, entry.step, at)
        return
      case "Progress":
        for (const { age, step } of entry.ranks) {
          if (age === undefined) continue
          if (moments.readyAt !== undefined) this.progress(moments, at - age)
          if (step !== undefined) this.step(moments, step, at - age)
        }
        return
      case "Notice":
        moments.stalled ||= entry.topic === "hang" || entry.topic === "silence"
        return
      case "LossDiverged":
      case "LossRecovered":
        moments.divergedAt = entry._tag === "LossDiverged" ? at : undefined
        return
      case "RankFailed":
        moments.firstFailureAt ??= at
        return
      case "AttemptDecided":
        moments.decidedAt = at
        moments.succeeded = entry.verdict.outcome._tag === "Succeeded"
        moments.faultAt = faultTime(moments, entry.verdict.outcome, at)
    }
  }

  get attemptCount(): number {
    return this.attempts.size
  }

  /** The attempt's ranks, as a share of the most that the run has had. */
  strengthOf(attempt: number | undefined): number {
    return (this.attempts.get(attempt ?? -1)?.worldSize ?? 0) / Math.max(1, this.largestSize)
  }

  /** By attempt: the steps that it made and that the job had to make again, where that is known. */
  stepsLost(): ReadonlyMap<number, number> {
    const lost = new Map<number, number>()
    /** Where the job went on. An attempt that failed before it had a step tells nothing. */
    let next: number | undefined
    for (const { attempt, concurrent, from, reached, succeeded } of [...this.attempts.values()].reverse()) {
      if (next !== undefined && !succeeded && this.knowsSteps) lost.set(attempt, Math.max(0, (reached ?? next) - next))
      if (concurrent) next = undefined
      else if (from !== undefined || reached !== undefined) next = from
    }
    return lost
  }

  /** Whether a hang has been warned of in this attempt, and nothing has moved since. */
  isStalled(attempt: number): boolean {
    const moments = this.attempts.get(attempt)
    return moments?.stalled === true && moments.decidedAt === undefined
  }

  /** Stretches that cover the run from its first entry to `end` without gap or overlap, whatever the clocks did. */
  stretches(end: number = this.lastAt): ReadonlyArray<Stretch> {
    const stretches: Array<Stretch> = []
    let from = this.startedAt ?? end
    const until = (time: number, phase: Phase, attempt?: number) => {
      const to = Math.min(end, Math.round(time))
      if (to <= from) return
      stretches.push({ phase, from, to, attempt })
      from = to
    }
    const all = [...this.attempts.values()]
    /** The next attempt that began alone. Time that several attempts share goes to the oldest. */
    let following = 0
    all.forEach((moments, index) => {
      const { attempt, decidedAt, endedAt, progressAt, readyAt } = moments
      while (following <= index || all[following]?.concurrent) following++
      const next = all[following]?.startedAt ?? end
      const last = following === all.length
      const stop = Math.min(next, decidedAt ?? endedAt ?? (last ? end : moments.lastAt))
      until(moments.startedAt, "waiting")
      if (readyAt === undefined) {
        // A program that never says that it is ready may be starting or training.
        until(stop, moments.watched && this.everReady ? "starting" : "unknown", attempt)
      } else {
        const fault = Math.min(stop, moments.faultAt ?? (moments.stalled ? (progressAt ?? stop) : stop))
        const spoilt = Math.min(fault, moments.divergedAt ?? fault)
        until(Math.min(readyAt, stop), "starting", attempt)
        if (moments.target > -Infinity) until(Math.min(spoilt, moments.caughtUpAt ?? spoilt), "redoing", attempt)
        until(spoilt, "training", attempt)
        until(fault, "diverged", attempt)
        until(stop, "detecting", attempt)
      }
      if (decidedAt !== undefined)
        until(Math.min(next, endedAt ?? (last ? end : moments.lastAt)), "tearingDown", attempt)
      // Its supervisor died at some time after its last entry.
      if (endedAt === undefined) until(next, "unknown")
    })
    until(end, "waiting")
    return stretches
  }

  private progress(moments: Moments, at: number): void {
    this.everReady = true
    moments.readyAt ??= at
    // Ages are rounded, so the same move can seem a little later in the next snapshot.
    if (at > (moments.progressAt ?? -Infinity) + 5) moments.stalled = false
    moments.progressAt = Math.max(moments.progressAt ?? at, at)
  }

  private step(moments: Moments, step: number, at: number): void {
    this.knowsSteps = true
    this.highestStep = Math.max(this.highestStep, step)
    const { behind, target } = moments
    if (moments.caughtUpAt !== undefined) return
    if (step < target) moments.behind = step > (behind?.step ?? -Infinity) ? { step, at } : (behind ?? { step, at })
    else if (behind === undefined) moments.caughtUpAt = step === target ? at : moments.startedAt
    // Not every step is reported or stored, so the moment may lie between two that are.
    else moments.caughtUpAt = behind.at + ((at - behind.at) * (target - behind.step)) / (step - behind.step)
  }
}
