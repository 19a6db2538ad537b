import * as Context from "effect/Context"
import type * as Duration from "effect/Duration"
import type * as Effect from "effect/Effect"
import type { StreamError, StreamSyncFailedError } from "../errors/stream.js"

/** Work that has been queued on a stream. */
export interface Pending<A> {
  /** The work's value. If it is not there yet, this synchronizes the stream. */
  readonly result: Effect.Effect<A, StreamError>
}

/**
 * An ordered queue of device work, which can be waited for with a deadline.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { DeviceStream, launch } from "effect-regroup"
 *
 * const worker = Effect.gen(function* () {
 *   const pending = yield* (yield* DeviceStream).enqueue((x: number) => 2 * x, 21)
 *   return yield* pending.result
 * })
 * console.log(await Effect.runPromise(launch(worker))) // prints: [ 42 ]
 * ```
 */
export class DeviceStream extends Context.Tag("effect-regroup/DeviceStream")<
  DeviceStream,
  {
    /**
     * Adds work to the queue, without waiting for it. On a worker thread, `kernel` travels as its source text, so it
     * must not use variables from around it, and its arguments are copied.
     */
    readonly enqueue: <Args extends ReadonlyArray<unknown>, A>(
      kernel: (...args: Args) => A,
      ...args: Args
    ) => Effect.Effect<Pending<Awaited<A>>, StreamSyncFailedError>
    /**
     * Waits for all the work so far, one caller at a time. Past the deadline it aborts the caller's `Collective`,
     * gives the stream a bounded time to come back, and fails.
     */
    readonly synchronize: Effect.Effect<void, StreamError>
    /** The deadline of the next `synchronize`: 4 times longer after each timeout, and reset by a success. */
    readonly deadline: Effect.Effect<Duration.Duration>
    /** Drops the queue and refuses more work. The end of the stream's scope does the same. */
    readonly close: Effect.Effect<void>
  }
>() {}
