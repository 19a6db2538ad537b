import type * as Effect from "effect/Effect"
import { innermost } from "../../../errors/innermost.js"
import type { Attempt } from "../../../services/Attempt.js"
import type { JobEvent } from "../../../services/Journal.js"
import type { WorkerEvent } from "../../../services/WorkerGroup.js"
import type { RankState } from "./ranks.js"

/**
 * Copies the ranks' events into the journal. Unlike a rule, this goes on during teardown, so that every rank which
 * reports a failure is recorded.
 */
export const recordEvents = (
  { number: attempt }: Attempt,
  ranks: ReadonlyArray<RankState>,
  record: (event: JobEvent) => Effect.Effect<void>
): ((event: WorkerEvent, from: RankState) => Effect.Effect<void> | undefined) => {
  const unready = new Set(ranks.flatMap(({ rank, ready }) => (ready ? [] : [rank])))

  return (event, { host, rank }) => {
    if (event._tag === "Started")
      return record({ _tag: "RankStarted", attempt, rank, pid: event.pid, warm: event.warm })
    if (event._tag !== "Said") return undefined
    const { message } = event
    switch (message._tag) {
      case "Ready":
        return unready.delete(rank) && unready.size === 0 ? record({ _tag: "AttemptReady", attempt }) : undefined
      case "Report":
        return record({ _tag: "Reported", attempt, rank, step: message.step, metrics: message.metrics })
      case "Raised":
        return record({ _tag: "RankFailed", attempt, rank, host, summary: innermost(message, rank).summary })
      case "Fail": {
        const summary = "summary" in message.error ? message.error.summary : message.error.message
        return record({ _tag: "RankFailed", attempt, rank, host, summary })
      }
      default:
        return undefined
    }
  }
}
