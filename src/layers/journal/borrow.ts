/** An application's journal may serve many jobs, one after another or at once, and need not be Regroup's. */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import { type JobEvent, Journal } from "../../services/Journal.js"
import { Feed, makeFeed } from "./feed.js"
import { makeTelemetry, unlessMeasured } from "./telemetry.js"

/** What the jobs of one journal have in common. */
interface Shared {
  nextAttempt: number
  readonly running: Set<symbol>
}

const sharedBy = new WeakMap<Journal["Type"], Shared>()

const share = (journal: Journal["Type"]): Shared => {
  const shared = sharedBy.get(journal) ?? { nextAttempt: 0, running: new Set() }
  sharedBy.set(journal, shared)
  return shared
}

/**
 * Puts one job's events as the journal should have them. The job itself keeps its own count of attempts, so a worker's
 * first attempt does not depend on which other jobs there have been.
 */
const keepApart = (shared: Shared): ((event: JobEvent) => JobEvent) => {
  const job = Symbol()
  const numbers = new Map<number, number>()
  const numberOf = (own: number) => {
    // Nodes agree on their numbers, so a job's own is kept where it is free.
    const number = numbers.get(own) ?? Math.max(own, shared.nextAttempt)
    numbers.set(own, number)
    shared.nextAttempt = Math.max(shared.nextAttempt, number + 1)
    return number
  }
  return (event) => {
    switch (event._tag) {
      case "JobStarted":
        shared.running.add(job)
        return event
      case "JobEnded":
        shared.running.delete(job)
        return shared.running.size === 0 ? event : { ...event, concurrent: true }
      case "AttemptStarted":
        return { ...event, attempt: numberOf(event.attempt), ...(shared.running.size > 1 && { concurrent: true }) }
      default:
        return event.attempt === undefined ? event : { ...event, attempt: numberOf(event.attempt) }
    }
  }
}

/** One job's view of the journal. The feed has this job's events alone. */
export const borrowJournal = (journal: Journal["Type"]): Effect.Effect<Context.Context<Journal | Feed>> =>
  Effect.map(Effect.clock, (clock) => {
    const [feed, measure, apart] = [makeFeed(), makeTelemetry(), keepApart(share(journal))]
    const record = (event: JobEvent) =>
      Effect.suspend(() => {
        const entry = { ...event, at: clock.unsafeCurrentTimeMillis() }
        const recorded = unlessMeasured(journal.record(apart(event)), () => measure(entry))
        return Effect.map(recorded, () => feed.publish(entry))
      })
    const { events, firstAttempt, lastCheckpoint, lastWorldSize, runId } = journal
    const borrowed = { events, firstAttempt, lastCheckpoint, lastWorldSize, runId, record }
    return Context.make(Journal, borrowed).pipe(Context.add(Feed, feed))
  })
