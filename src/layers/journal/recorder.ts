import { randomUUID } from "node:crypto"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"
import { type JobEvent, Journal, type JournalEntry } from "../../services/Journal.js"
import { Feed, makeFeed } from "./feed.js"
import { LostSteps } from "./lostSteps.js"
import { makeTelemetry, markMeasured } from "./telemetry.js"

export interface Options {
  /** A new UUID by default. */
  readonly runId?: string | undefined
  /** Gets each entry before `record` returns. By default, warnings go to Effect's logger. */
  readonly write?: ((entry: JournalEntry) => Effect.Effect<void>) | undefined
}

const logWarnings = (entry: JournalEntry) =>
  entry._tag === "Notice" && entry.level === "warning" ? Effect.logWarning(entry.message) : Effect.void

/**
 * When an attempt begins at step 0 or 1 and this journal did not see the attempt before it, `checkStoredSteps` gets that
 * first report, to find out whether steps were lost.
 */
export const makeJournal = Effect.fnUntraced(function* (
  options: Options = {},
  earlier: Pick<Journal["Type"], "firstAttempt" | "lastCheckpoint" | "lastWorldSize"> = { firstAttempt: 0 },
  checkStoredSteps?: (first: JobEvent & { readonly attempt: number }) => Effect.Effect<void>
) {
  const clock = yield* Effect.clock
  const write = options.write ?? logWarnings
  const measure = makeTelemetry()
  const lostSteps = new LostSteps()
  const feed = makeFeed()
  const record = (event: JobEvent): Effect.Effect<void> =>
    Effect.suspend(() => {
      const entry = { ...event, at: clock.unsafeCurrentTimeMillis() }
      const recorded = write(entry).pipe(
        Effect.zipRight(measure(entry)),
        Effect.zipRight(markMeasured),
        Effect.map(() => feed.publish(entry))
      )
      const unseen = lostSteps.startsOver(event) && !lostSteps.knowsAttemptBefore(event.attempt)
      const warning = lostSteps.apply(event)
      if (unseen && checkStoredSteps !== undefined) return Effect.zipRight(recorded, checkStoredSteps(event))
      return warning === undefined ? recorded : Effect.zipRight(recorded, record(warning))
    })
  const events = Stream.unwrapScoped(feed.subscribe)
  const journal = Journal.of({ runId: options.runId ?? randomUUID(), ...earlier, record, events })
  return Context.make(Journal, journal).pipe(Context.add(Feed, feed))
})
