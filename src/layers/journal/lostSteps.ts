import type { JobEvent } from "../../services/Journal.js"

/** Fewer steps than this are no real progress: few scripts have saved by then. */
const fewestSteps = 5

interface Steps {
  readonly attempt: number
  /** The first rank to report. The others may count something else. */
  readonly rank: number
  last: number
  /** False if the count went down, as one does that begins anew in each epoch. */
  rising: boolean
}

/** Notices an attempt that begins at step 0 or 1, though the one before it had come much further. */
export class LostSteps {
  private latest: Steps | undefined
  private resumedIn: number | undefined
  /** Jobs have overlapped, so the attempt before may be another job's. */
  private mixed = false

  /** Whether this event is the first step of an attempt that starts from nothing. */
  startsOver(event: JobEvent): event is Extract<JobEvent, { _tag: "Reported" }> & { readonly step: number } {
    if (this.mixed || event._tag !== "Reported" || event.step === undefined || event.step > 1) return false
    return event.attempt > (this.latest?.attempt ?? 0) && event.attempt !== this.resumedIn
  }

  /** Whether the steps of the attempt before this one are known. */
  knowsAttemptBefore(attempt: number): boolean {
    return this.latest?.attempt === attempt - 1
  }

  /** Gives the warning that the event calls for, if any. */
  apply(event: JobEvent): JobEvent | undefined {
    if (event._tag === "AttemptStarted" && event.concurrent) this.mixed = true
    if (event._tag === "JobEnded" && !event.concurrent) {
      if (event.status === "succeeded" || this.mixed) this.latest = undefined
      this.mixed = false
    }
    if (event._tag === "CheckpointResumed" || event._tag === "SnapshotResumed") this.resumedIn = event.attempt
    if (event._tag !== "Reported" || event.step === undefined) return undefined
    const { attempt, rank, step } = event
    const { latest } = this
    if (latest?.attempt === attempt && latest.rank === rank) {
      latest.rising &&= step >= latest.last
      latest.last = step
    }
    if (latest !== undefined && latest.attempt >= attempt) return undefined
    const lost = this.startsOver(event) && latest?.rising === true && latest.last >= fewestSteps
    this.latest = { attempt, rank, last: step, rising: true }
    if (!lost) return undefined
    const message = `attempt ${attempt} began again at step ${step}, though attempt ${latest.attempt} had reached step ${latest.last}: ${latest.last} steps were lost. The script had saved no checkpoint, or does not resume from it.`
    return { _tag: "Notice", level: "warning", topic: "progress", message, attempt }
  }
}
