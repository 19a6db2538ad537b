import { writeFileSync } from "node:fs"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import * as Stream from "effect/Stream"
import { JobError } from "../../errors/job.js"
import type { Subscriber } from "../../layers/journal/feed.js"

const encodeError = Schema.encodeSync(JobError)

/**
 * Leaves a failed job's error for the Python process that waits for it, which makes a `ChildFailedError` of it. Without
 * the file, that error has only what the supervisor printed.
 */
export const keepVerdict =
  (file: string): Subscriber =>
  (entries) => {
    const pids = new Map<number, number>()
    return Stream.runForEach(entries, (entry) =>
      Effect.ignore(
        Effect.try(() => {
          if (entry._tag === "AttemptStarted") pids.clear()
          if (entry._tag === "RankStarted" && entry.pid !== undefined) pids.set(entry.rank, entry.pid)
          if (entry._tag !== "JobEnded" || entry.error === undefined) return
          const first = Math.min(...pids.keys())
          const processes = Object.fromEntries([...pids].map(([rank, pid]) => [rank, [rank - first, pid]]))
          writeFileSync(file, JSON.stringify({ ...encodeError(entry.error), message: entry.error.message, processes }))
        })
      )
    )
  }
