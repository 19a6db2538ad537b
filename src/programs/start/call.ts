import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { formatDuration } from "../../errors/format.js"
import { RequestError } from "../../errors/handle.js"
import type { JobError } from "../../errors/job.js"
import { fromPayload, toPayload } from "../../layers/worker/requests.js"
import type { Dispatcher } from "../../layers/worker-group/pool/dispatcher.js"
import { identityOf } from "../../services/protocol/telemetry.js"

/** Sends a request through its Schemas. `typed` gives a root cause the worker's own error type. */
export const makeCall = (dispatcher: Dispatcher, hangWarn: Duration.Duration, typed: (error: JobError) => unknown) => {
  let warned = false
  const warnIfUnserved = Effect.suspend(() => {
    if (warned || dispatcher.isServed()) return Effect.void
    warned = true
    return Effect.logWarning(`a request has waited ${formatDuration(hangWarn)}, and no rank is serving its Inbox`)
  }).pipe(Effect.delay(hangWarn), Effect.zipRight(Effect.never))

  return (request: Schema.TaggedRequest.Any): Effect.Effect<unknown, unknown, unknown> =>
    Effect.gen(function* () {
      const tag = request._tag
      const unfit = (detail: string) => new RequestError({ request: tag, reason: "Encoding", detail })
      const payload = yield* Effect.mapError(toPayload(Schema.serialize(request)), unfit)
      const span = Option.getOrUndefined(yield* Effect.option(Effect.currentSpan))
      const parent = span && identityOf(span)
      const answer = Effect.mapError(dispatcher.call(tag, { payload, parent }), (error) =>
        error._tag === "RequestError" ? error : typed(error)
      )
      const served = dispatcher.isServed()
      if (served) warned = false
      const text = yield* served || !Duration.isFinite(hangWarn) ? answer : Effect.raceFirst(answer, warnIfUnserved)
      return yield* yield* Effect.mapError(
        fromPayload(text, (encoded) => Schema.deserializeExit(request, encoded)),
        unfit
      )
    })
}
