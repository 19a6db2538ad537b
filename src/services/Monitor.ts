import * as Context from "effect/Context"
import type * as Duration from "effect/Duration"
import type * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"
import type { Metrics } from "./protocol/lifecycle.js"

/**
 * What a worker tells its supervisor. No call waits for an answer.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { launch, Monitor } from "effect-regroup"
 *
 * const worker = Effect.flatMap(Monitor, (monitor) => monitor.section("load", { timeout: "10 millis" })(Effect.never))
 * console.log((await Effect.runPromise(Effect.flip(launch(worker))))._tag) // prints: SectionTimeoutError
 * ```
 */
export class Monitor extends Context.Tag("effect-regroup/Monitor")<
  Monitor,
  {
    /** Ends the attempt with this error, unless another cause came first. `retry: false` ends the job too. */
    readonly signal: (error: unknown, options?: { readonly retry?: boolean | undefined }) => Effect.Effect<void>
    /** Says that this rank has started. Only a worker run with `readiness: "manual"` has to. */
    readonly ready: Effect.Effect<void>
    /** A sign of progress, for `progressTimeout`. */
    readonly progress: Effect.Effect<void>
    /** A sign of progress with figures, which go into the journal. */
    readonly report: (metrics: Metrics, options?: { readonly step?: number | undefined }) => Effect.Effect<void>
    /** Declares a slow phase. While it lasts, its own timeout, if any, replaces this rank's other deadlines. */
    readonly section: (
      name: string,
      options?: { readonly timeout?: Duration.DurationInput | undefined }
    ) => <A, E, R>(self: Effect.Effect<A, E, R>) => Effect.Effect<A, E, R>
    /**
     * Runs `check` at each monitor interval until the scope closes. A failure, or `false`, ends the attempt. While a
     * check has not answered, the rank sends no heartbeat.
     */
    readonly healthCheck: <E, R>(
      name: string,
      check: Effect.Effect<unknown, E, R>
    ) => Effect.Effect<void, never, R | Scope.Scope>
  }
>() {}
