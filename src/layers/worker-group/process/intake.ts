/** What one connection's frames go through before they are decoded: reports are thinned, and text is cut. */
import * as Predicate from "effect/Predicate"
import { cutText } from "../../../errors/cut.js"
import { isPlainAlive } from "../../../services/protocol/lifecycle.js"
import { lastWords, NewestReports } from "../../../services/protocol/reports.js"

/** In metrics. A report itself counts as ten. Past this allowance, only the newest are passed on at each interval. */
const allowance = { burst: 200_000, perMilli: 20, intervalMillis: 100 }

/** These hold the user's data, under limits of their own. */
const payloads: ReadonlySet<unknown> = new Set([
  "Join",
  "JoinChunk",
  "StoreSnapshotChunk",
  "Result",
  "Done",
  "Reply",
  "Log",
  "SpanEnded"
])

export interface Intake {
  /** Gives the reason, if a frame was refused. */
  readonly take: (frame: unknown) => string | undefined
  /** Passes on the reports that are held. */
  readonly flush: () => void
}

export const makeIntake = (pass: (frame: unknown) => string | undefined): Intake => {
  const held = new NewestReports<unknown>()
  let [tokens, countedAt] = [allowance.burst, performance.now()]
  let timer: NodeJS.Timeout | undefined
  let refusal: string | undefined

  const flush = () => {
    clearTimeout(timer)
    timer = undefined
    for (const report of held.takeAll()) refusal ??= pass(cutText(report))
  }
  const admits = (cost: number) => {
    const now = performance.now()
    tokens = Math.min(allowance.burst, tokens + (now - countedAt) * allowance.perMilli)
    countedAt = now
    if (held.size > 0 || tokens < cost) return false
    tokens -= cost
    return true
  }

  const take = (frame: unknown) => {
    if (!Predicate.isRecord(frame)) return pass(frame)
    if (isPlainAlive(frame)) return refusal ?? pass(frame)
    if (frame._tag === "Report" && Predicate.isRecord(frame.metrics)) {
      const names = Object.keys(frame.metrics)
      if (!admits(names.length + 10)) {
        held.add(names, frame)
        timer ??= setTimeout(flush, allowance.intervalMillis)
        return refusal
      }
    } else if (held.size > 0 && lastWords.has(frame._tag)) flush()
    return refusal ?? pass(payloads.has(frame._tag) ? frame : cutText(frame, { keepExpected: true }))
  }
  return { take, flush }
}
