/** The worker of telemetry.test.ts, for a fiber and for a process. */
import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import { Collective, runWorker } from "effect-regroup"

class BadBatch extends Data.TaggedError("BadBatch")<{ readonly message: string }> {}

function parseBatch() {
  return new BadBatch({ message: "too short" })
}

export const traced = Effect.gen(function* () {
  const { attempt } = yield* Collective
  if (process.argv[2] === "killed" && attempt === 0) {
    const die = Effect.zipRight(
      Effect.log("last words"),
      Effect.sync(() => process.kill(process.pid, "SIGKILL"))
    )
    yield* Effect.withSpan(die, "doomed")
  }
  yield* Effect.logDebug("quiet", { n: 1 })
  yield* Effect.logTrace("too quiet")
  yield* Effect.annotateCurrentSpan("batch", 7).pipe(
    Effect.zipRight(Effect.annotateLogs(Effect.logWarning("two\nlines"), { shard: 3 })),
    Effect.zipRight(Effect.suspend(parseBatch)),
    Effect.withSpan("inner"),
    Effect.catchAllCause((cause) => Effect.logError("skipped", cause)),
    Effect.withSpan("outer")
  )
  yield* Effect.annotateCurrentSpan("loss", 0.5)
  return (yield* Effect.currentSpan).traceId
})

if (process.env.REGROUP_SOCKET !== undefined) runWorker(traced)
