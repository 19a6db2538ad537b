import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Mailbox from "effect/Mailbox"
import type * as Scope from "effect/Scope"
import type * as Stream from "effect/Stream"
import type { Journal, JournalEntry } from "../../services/Journal.js"

export type Observer<R> = (events: Stream.Stream<JournalEntry>) => Effect.Effect<unknown, never, R>

/** Past this many unread events, an observer loses the oldest rather than holding up the job. */
const capacity = 65_536

/**
 * A journal that also feeds an observer. Unlike `Journal.events`, which may serve many jobs, the stream has this job's
 * events alone, from the first, and then ends. Closing the scope lets the observer finish.
 */
export const observed = <R>(
  journal: Journal["Type"],
  observer: Observer<R>
): Effect.Effect<Journal["Type"], never, R | Scope.Scope> =>
  Effect.gen(function* () {
    const entries = yield* Mailbox.make<JournalEntry>({ capacity, strategy: "sliding" })
    const reader = yield* Effect.forkScoped(observer(Mailbox.toStream(entries)))
    yield* Effect.addFinalizer((exit) =>
      Effect.zipRight(entries.end, Exit.isInterrupted(exit) ? Effect.void : Effect.interruptible(Fiber.join(reader)))
    )
    return {
      ...journal,
      record: (event) =>
        Effect.flatMap(Clock.currentTimeMillis, (at) =>
          Effect.zipLeft(journal.record(event), entries.offer({ ...event, at }))
        )
    }
  })
