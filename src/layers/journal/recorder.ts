import { randomUUID } from "node:crypto"
import * as Effect from "effect/Effect"
import * as PubSub from "effect/PubSub"
import * as Stream from "effect/Stream"
import { type JobEvent, Journal, type JournalEntry } from "../../services/Journal.js"
import { LostSteps } from "./lostSteps.js"
import { makeTelemetry } from "./telemetry.js"

export interface Options {
  /** A new UUID by default. */
  readonly runId?: string | undefined
  /** Gets each entry before `record` returns. By default, warnings go to Effect's logger. */
  readonly write?: ((entry: JournalEntry) => Effect.Effect<void>) | undefined
}

const logWarnings = (entry: JournalEntry) =>
  entry._tag === "Notice" && entry.level === "warning" ? Effect.logWarning(entry.message) : Effect.void

/** `recheck` gets the first step of an attempt that starts from nothing, if another journal saw the attempt before. */
export const makeJournal = Effect.fnUntraced(function* (
  options: Options = {},
  firstAttempt: number = 0,
  recheck?: (first: JobEvent & { readonly attempt: number }) => Effect.Effect<void>
) {
  const clock = yield* Effect.clock
  const write = options.write ?? logWarnings
  const measure = makeTelemetry()
  const lostSteps = new LostSteps()
  const entries = yield* PubSub.sliding<JournalEntry>({ capacity: 4096, replay: 1024 })
  const record = (event: JobEvent): Effect.Effect<void> =>
    Effect.suspend(() => {
      const entry = { ...event, at: clock.unsafeCurrentTimeMillis() }
      const recorded = write(entry).pipe(
        Effect.zipRight(measure(entry)),
        Effect.zipLeft(PubSub.publish(entries, entry))
      )
      const unseen = lostSteps.startsOver(event) && !lostSteps.knowsAttemptBefore(event.attempt)
      const warning = lostSteps.apply(event)
      if (unseen && recheck !== undefined) return Effect.zipRight(recorded, recheck(event))
      return warning === undefined ? recorded : Effect.zipRight(recorded, record(warning))
    })
  return Journal.of({ runId: options.runId ?? randomUUID(), firstAttempt, record, events: Stream.fromPubSub(entries) })
})
