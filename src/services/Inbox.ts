import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type * as Request from "effect/Request"
import type * as Schema from "effect/Schema"

/** A handler for each tag of a union of requests. It succeeds and fails as its request says. */
export type Handlers<A extends Schema.TaggedRequest.All> = {
  readonly [Tag in A["_tag"]]: (
    request: Extract<A, { readonly _tag: Tag }>
  ) => Effect.Effect<
    Request.Request.Success<Extract<A, { readonly _tag: Tag }>>,
    Request.Request.Error<Extract<A, { readonly _tag: Tag }>>,
    unknown
  >
}

type NeedsOf<H> = {
  [Tag in keyof H]: H[Tag] extends (request: never) => Effect.Effect<unknown, unknown, infer R> ? R : never
}[keyof H]

/**
 * What comes to a rank from the application: requests, and word that it should stop.
 *
 * @example
 * ```ts
 * import { Effect, Schema } from "effect"
 * import { Inbox, start } from "effect-regroup"
 *
 * class Square extends Schema.TaggedRequest<Square>()("Square", {
 *   payload: { n: Schema.Number },
 *   success: Schema.Number,
 *   failure: Schema.Never
 * }) {}
 *
 * const worker = Effect.flatMap(Inbox, (inbox) => inbox.serve(Square, { Square: ({ n }) => Effect.succeed(n * n) }))
 * const program = Effect.flatMap(start(worker), (job) => job.call(new Square({ n: 7 })))
 * console.log(await Effect.runPromise(Effect.scoped(program))) // prints: 49
 * ```
 */
export class Inbox extends Context.Tag("effect-regroup/Inbox")<
  Inbox,
  {
    /**
     * Answers the job's `call`s, `concurrency` at a time (1 by default). Further ones wait with their callers. It returns
     * once the rank has been asked to stop and has answered what it had. A handler's defect fails the rank.
     */
    readonly serve: <A extends Schema.TaggedRequest.All, I, R, const H extends Handlers<A>>(
      schema: Schema.Schema<A, I, R>,
      handlers: H,
      options?: { readonly concurrency?: number | undefined }
    ) => Effect.Effect<void, never, R | Schema.WithResult.Context<A> | NeedsOf<H>>
    /**
     * Waits until this rank is asked to stop, and says why. Once a rank has used this, `isStopping` or `serve`, a stop
     * waits for it to return, for `shutdownTimeout` at most.
     */
    readonly stopping: Effect.Effect<"stop" | "resize">
    /** Whether this rank has been asked to stop. Unlike `Checkpoints.shouldStop`, each rank has its own answer. */
    readonly isStopping: Effect.Effect<boolean>
  }
>() {}
