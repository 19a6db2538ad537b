import * as Context from "effect4/Context"
import type * as Effect from "effect4/Effect"
import type * as Schema from "effect4/Schema"
import type { RequestError } from "./errors.js"

/**
 * An `Rpc` of `effect/rpc` that has one answer and no middleware. Effect may still change that module, so this names
 * only the fields that Regroup reads.
 */
export interface Procedure {
  readonly _tag: string
  readonly payloadSchema: Schema.Top
  readonly successSchema: Schema.Top & { readonly "~effect/rpc/RpcSchema/StreamSchema"?: never }
  readonly errorSchema: Schema.Top
  readonly middlewares: ReadonlySet<never>
}

/** One `Rpc`, or an `RpcGroup`. */
export type Procedures<P extends Procedure> = P | { readonly requests: ReadonlyMap<string, P> }

/** A handler for each procedure, by its tag. */
export type Handlers<P extends Procedure> = {
  readonly [Each in P as Each["_tag"]]: (
    payload: Each["payloadSchema"]["Type"]
  ) => Effect.Effect<Each["successSchema"]["Type"], Each["errorSchema"]["Type"], unknown>
}

type Payload<P extends Procedure> = P["payloadSchema"]["~type.make.in"]

/** Sends a request. It may fail with `E`, which says how the rank was lost, and needs `R`. */
export type Call<E, R = never> = <P extends Procedure>(
  procedure: P,
  ...payload: undefined extends Payload<P> ? [payload?: Payload<P>] : [payload: Payload<P>]
) => Effect.Effect<
  P["successSchema"]["Type"],
  P["errorSchema"]["Type"] | RequestError | E,
  P["payloadSchema"]["EncodingServices"] | P["successSchema" | "errorSchema"]["DecodingServices"] | R
>

type NeedsOf<H> = {
  [Tag in keyof H]: H[Tag] extends (payload: never) => Effect.Effect<unknown, unknown, infer R> ? R : never
}[keyof H]

/**
 * What comes to a rank from the application: requests, and word that it should stop.
 *
 * @example
 * ```ts
 * import { Effect, Schema } from "effect"
 * import { Rpc } from "effect/rpc"
 * import { Inbox, start } from "effect-regroup/v4"
 *
 * const Square = Rpc.make("Square", { payload: { n: Schema.Number }, success: Schema.Number })
 *
 * const worker = Inbox.use((inbox) => inbox.serve(Square, { Square: ({ n }) => Effect.succeed(n * n) }))
 * const program = Effect.flatMap(start(worker), (job) => job.call(Square, { n: 7 }))
 * console.log(await Effect.runPromise(Effect.scoped(program))) // prints: 49
 * ```
 */
export class Inbox extends Context.Service<
  Inbox,
  {
    /**
     * Answers the job's `call`s, `concurrency` at a time (1 by default). Further ones wait with their callers. It returns
     * once the rank has been asked to stop and has answered what it had. A handler's defect fails the rank.
     */
    readonly serve: <P extends Procedure, const H extends Handlers<P>>(
      procedures: Procedures<P>,
      handlers: H,
      options?: { readonly concurrency?: number | undefined }
    ) => Effect.Effect<
      void,
      never,
      P["payloadSchema"]["DecodingServices"] | P["successSchema" | "errorSchema"]["EncodingServices"] | NeedsOf<H>
    >
    /**
     * Waits until this rank is asked to stop, and says why. Once a rank has used this, `isStopping` or `serve`, a stop
     * waits for it to return, for `shutdownTimeout` at most.
     */
    readonly stopping: Effect.Effect<"stop" | "resize">
    /** Whether this rank has been asked to stop. Unlike `Checkpoints.shouldStop`, each rank has its own answer. */
    readonly isStopping: Effect.Effect<boolean>
  }
>()("effect-regroup/Inbox") {}
