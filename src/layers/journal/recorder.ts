import { randomUUID } from "node:crypto"
import * as Effect from "effect/Effect"
import * as PubSub from "effect/PubSub"
import * as Stream from "effect/Stream"
import { Journal, type JournalEntry } from "../../services/Journal.js"
import { makeTelemetry } from "./telemetry.js"

export interface Options {
  /** A new UUID by default. */
  readonly runId?: string | undefined
  /** Gets each entry before `record` returns. By default, warnings go to Effect's logger. */
  readonly write?: ((entry: JournalEntry) => Effect.Effect<void>) | undefined
}

const logWarnings = (entry: JournalEntry) =>
  entry._tag === "Notice" && entry.level === "warning" ? Effect.logWarning(entry.message) : Effect.void

export const makeJournal = Effect.fnUntraced(function* (options: Options = {}, firstAttempt: number = 0) {
  const clock = yield* Effect.clock
  const write = options.write ?? logWarnings
  const measure = makeTelemetry()
  const entries = yield* PubSub.sliding<JournalEntry>({ capacity: 4096, replay: 1024 })
  return Journal.of({
    runId: options.runId ?? randomUUID(),
    firstAttempt,
    record: (event) =>
      Effect.suspend(() => {
        const entry = { ...event, at: clock.unsafeCurrentTimeMillis() }
        return write(entry).pipe(Effect.zipRight(measure(entry)), Effect.zipLeft(PubSub.publish(entries, entry)))
      }),
    events: Stream.fromPubSub(entries)
  })
})
