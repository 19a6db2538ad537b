import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { WorkerMessage } from "../../../services/Protocol.js"
import { lastWords, NewestReports } from "../../../services/protocol/reports.js"
import type { WorkerEvent } from "../../../services/WorkerGroup.js"

/*
 * Keeps reports from filling a queue that failures, stops, saves and heartbeats also use. Reports pass as they are while
 * a window has room. Beyond that, only each rank's newest wait for their turn.
 */

type Report = Extract<WorkerMessage, { _tag: "Report" }>

interface Options {
  readonly forward: (event: WorkerEvent) => void
  /** About how many bytes of reports may be forwarded between two renewals of the window. */
  readonly window: number
  /** Returns once what was forwarded has been taken in, and it is time for more. */
  readonly renewal: Effect.Effect<void>
}

export interface Thinning {
  readonly offer: (event: WorkerEvent) => void
  /** Forwards all that is held back. */
  readonly flush: () => void
}

interface Held {
  readonly reports: NewestReports<Report>
  /** The rank's last report, until its step has been forwarded. */
  news: Report | undefined
}

const bytesOf = ({ metrics }: Report) => Object.keys(metrics).reduce((sum, name) => sum + name.length + 24, 100)

export const makeThinning = Effect.fnUntraced(function* ({
  forward,
  renewal,
  window
}: Options): Effect.fn.Return<Thinning, never, Scope.Scope> {
  const held = new Map<number, Held>()
  const heardFrom = new Set<number>()
  const isLow = yield* Effect.makeLatch()
  let room = window

  const pass = (rank: number, message: Report) => {
    room -= bytesOf(message)
    if (room < window / 2) isLow.unsafeOpen()
    forward({ _tag: "Said", rank, message })
  }

  const hold = (rank: number, report: Report) => {
    const reports = held.get(rank)?.reports ?? new NewestReports<Report>()
    reports.add(Object.keys(report.metrics), report)
    held.set(rank, { reports, news: report })
  }

  const release = (rank: number) => {
    for (const report of held.get(rank)?.reports.takeAll() ?? []) pass(rank, report)
    held.delete(rank)
  }

  /** The ranks that have waited longest go first. The step of the others goes alone, as their sign of progress. */
  const renew = () => {
    room = Math.min(window, room + window)
    for (const [rank, waiting] of held) {
      if (room > 0) release(rank)
      else if (waiting.news) forward({ _tag: "Said", rank, message: { ...waiting.news, metrics: {} } })
      waiting.news = undefined
    }
    return room < window / 2 ? Effect.void : isLow.close
  }
  yield* isLow.await.pipe(Effect.zipRight(renewal), Effect.flatMap(renew), Effect.forever, Effect.forkScoped)

  const offer = (event: WorkerEvent) => {
    if (event._tag === "Said" && event.message._tag === "Report") {
      const { message, rank } = event
      // A rank's first step shows whether it has resumed.
      const passes = !heardFrom.has(rank) || (room > 0 && !held.has(rank))
      heardFrom.add(rank)
      return passes ? pass(rank, message) : hold(rank, message)
    }
    if (event._tag === "Exited" || (event._tag === "Said" && lastWords.has(event.message._tag))) release(event.rank)
    forward(event)
  }

  const flush = () => {
    for (const rank of held.keys()) release(rank)
  }

  return { offer, flush }
})
