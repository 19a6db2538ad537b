import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Schema from "effect/Schema"
import type { WorkerServices } from "../../layers/worker/session.js"
import * as FiberWorkerGroup from "../../layers/worker-group/FiberWorkerGroup.js"
import { AroundRank } from "../../layers/worker-group/fibers.js"
import type { WorkerGroup } from "../../services/WorkerGroup.js"
import { encodeResult, encodingFailures, type Schemas } from "./outcomes.js"

/** With `schemas`, outcomes are encoded as a process's are, so that they can reach other nodes. */
export const fiberGroup = <R>(
  worker: Effect.Effect<unknown, unknown, R>,
  options: FiberWorkerGroup.Options,
  schemas: Schemas<unknown, unknown> | undefined
): Layer.Layer<WorkerGroup, never, Exclude<R, WorkerServices>> => {
  if (schemas === undefined) return FiberWorkerGroup.layer(worker, options)
  // Without a Schema a failure arrives as plain JSON, which must not pass for the worker's error type.
  const error = schemas.error ?? Schema.Unknown.pipe(Schema.filter(() => false))
  const encoding = Effect.map(
    AroundRank,
    (around): AroundRank["Type"] =>
      (session, run) =>
        around({ ...session, link: encodingFailures(session.link, error) }, run)
  )
  const encoded = Effect.flatMap(worker, (result) => encodeResult(result, schemas.success))
  return Layer.provide(FiberWorkerGroup.layer(encoded, options), Layer.effect(AroundRank, encoding))
}
