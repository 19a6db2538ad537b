import * as Cause from "effect/Cause"
import * as Chunk from "effect/Chunk"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { Feed, follow, type Subscriber } from "../../layers/journal/feed.js"
import type { JournalEntry } from "../../services/Journal.js"
import { apart } from "../apart.js"

const isFinal = (entry: JournalEntry) =>
  entry._tag === "JobEnded" || (entry._tag === "AttemptDecided" && entry.verdict.restartAfter === null)

/** A subscription that is closed at once gives the latest entries. */
const hasOutcome = Effect.scoped(Effect.flatMap(Feed, (feed) => feed.subscribe)).pipe(
  Effect.flatMap(Stream.runCollect),
  Effect.map(Chunk.some(isFinal))
)

/**
 * Runs a job with the user's observer beside it. The observer's defect is logged at once, and ends the job. A job that
 * already has its outcome keeps it, since its work is done.
 */
export const observed =
  <RO>(observer: Subscriber<RO> | undefined) =>
  <A, E, R>(job: Effect.Effect<A, E, R>): Effect.Effect<A, E, R | RO | Feed | Scope.Scope> =>
    observer === undefined
      ? job
      : Effect.gen(function* () {
          const defect = yield* Deferred.make<never>()
          const report = Effect.fnUntraced(function* (cause: Cause.Cause<never>) {
            if (Cause.isInterruptedOnly(cause)) return
            if (yield* hasOutcome) return yield* Effect.logError("observe failed, after the job's work was over", cause)
            yield* Effect.logError("observe failed, so the job is being stopped", cause)
            yield* Deferred.failCause(defect, cause)
          })
          yield* follow((entries) =>
            Effect.catchAllCause(
              Effect.suspend(() => observer(entries)),
              report
            )
          )
          // A race that is interrupted does not itself wait for its sides, and the job must end before its scope closes.
          return yield* apart(Effect.raceFirst(job, defect))
        })
