import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { WorkerMessage } from "../../../services/Protocol.js"
import type { WorkerEvent } from "../../../services/WorkerGroup.js"

/*
 * Keeps reports from filling a queue that failures, stops, saves and heartbeats also use. Reports pass as they are while
 * a window has room. Beyond that, each rank's are merged into one, with the newest step and value of each metric.
 */

type Report = Extract<WorkerMessage, { _tag: "Report" }>

export interface ThinningOptions {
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
  step: number | undefined
  /** From the least recently reported. */
  readonly metrics: Map<string, number>
  /** The rank has reported since its step was last forwarded. */
  isNews: boolean
}

/** Bounds what is held of a rank that makes up new names without end. */
const heldMetrics = 10_000

/** What a rank may say at every step. All else follows the rank's held report, which may be its last. */
const overtaking: ReadonlySet<WorkerMessage["_tag"]> = new Set([
  "Alive",
  "Position",
  "Join",
  "JoinChunk",
  "EnterSection",
  "LeaveSection",
  "Load"
] as const)

const bytesOf = ({ metrics }: Report) => Object.keys(metrics).reduce((sum, name) => sum + name.length + 24, 100)

export const makeThinning = Effect.fnUntraced(function* ({
  forward,
  renewal,
  window
}: ThinningOptions): Effect.fn.Return<Thinning, never, Scope.Scope> {
  const held = new Map<number, Held>()
  const heardFrom = new Set<number>()
  const isLow = yield* Effect.makeLatch()
  let room = window

  const pass = (rank: number, message: Report) => {
    room -= bytesOf(message)
    if (room < window / 2) isLow.unsafeOpen()
    forward({ _tag: "Said", rank, message })
  }

  const hold = (rank: number, { metrics, step }: Report) => {
    const merged = held.get(rank) ?? { step, metrics: new Map(), isNews: true }
    held.set(rank, merged)
    merged.step = step ?? merged.step
    merged.isNews = true
    for (const [name, value] of Object.entries(metrics)) {
      merged.metrics.delete(name)
      merged.metrics.set(name, value)
    }
    for (const name of merged.metrics.keys()) {
      if (merged.metrics.size <= heldMetrics) break
      merged.metrics.delete(name)
    }
  }

  const release = (rank: number) => {
    const merged = held.get(rank)
    if (merged === undefined) return
    held.delete(rank)
    pass(rank, { _tag: "Report", step: merged.step, metrics: Object.fromEntries(merged.metrics) })
  }

  /** The ranks that have waited longest go first. The step of the others goes alone, as their sign of progress. */
  const renew = () => {
    room = Math.min(window, room + window)
    for (const [rank, merged] of held) {
      if (room > 0) release(rank)
      else if (merged.isNews) {
        merged.isNews = false
        forward({ _tag: "Said", rank, message: { _tag: "Report", step: merged.step, metrics: {} } })
      }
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
    const overtakes = event._tag === "Said" ? overtaking.has(event.message._tag) : event._tag === "Printed"
    if ("rank" in event && !overtakes) release(event.rank)
    forward(event)
  }

  const flush = () => {
    for (const rank of held.keys()) release(rank)
  }

  return { offer, flush }
})
