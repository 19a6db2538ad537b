import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import { StreamSyncFailedError, StreamSyncTimeoutError } from "../../../errors/stream.js"
import { Collective } from "../../../services/Collective.js"
import type { DeviceStream } from "../../../services/DeviceStream.js"
import { summarize } from "../failure.js"

export interface Options {
  /** The deadline of `synchronize`: 30 seconds by default. With 0 it is a direct call, with no limit. */
  readonly timeout?: Duration.DurationInput | undefined
  /** `false` also makes `synchronize` a direct call. */
  readonly recovery?: boolean | undefined
  /** After a timeout, how long the aborted stream may take to come back: 5 seconds by default. */
  readonly abortTimeout?: Duration.DurationInput | undefined
}

/** A device's own way to wait and to give up. */
export interface Device<R = never> {
  /** Ends when all the device's work so far has. It must not block the event loop. */
  readonly synchronize: Effect.Effect<unknown, unknown, R>
  /** Runs after a timeout. It should make a stuck `synchronize` return, as aborting a communicator does. */
  readonly abort?: Effect.Effect<unknown, unknown, R> | undefined
}

export interface Backend extends Device {
  /** Starts work behind all that came before. `outcome` gets its value, or why it has none. */
  readonly submit: <Args extends ReadonlyArray<unknown>, A>(
    kernel: (...args: Args) => A,
    args: Args,
    outcome: Deferred.Deferred<Awaited<A>, string>
  ) => Effect.Effect<void>
  /** Runs before the deadline is set. It lets work that takes real time finish, where the clock takes none. */
  readonly catchUp?: Effect.Effect<void>
  /** Gives up on the work in hand, and fails it with the reason. */
  readonly discard: (reason: string) => Effect.Effect<void>
}

/** Runs inside each call on a device, whatever its backend. The test kit makes a stream stick with it. */
export class InsideDevice extends Context.Reference<InsideDevice>()("effect-regroup/InsideDevice", {
  defaultValue: (): Effect.Effect<void> => Effect.void
}) {}

const growth = 4
const closedReason = "the stream is closed"

/** A stream may outlive an attempt, so the group is the caller's, looked up at each call. */
const callersGroup = Effect.map(Effect.serviceOption(Collective), Option.getOrUndefined)

const failed = (cause: string) =>
  Effect.flatMap(callersGroup, (group) => new StreamSyncFailedError({ ranks: group ? [group.rank] : [], cause }))

export const makeStream = (
  backend: Backend,
  options: Options
): Effect.Effect<DeviceStream["Type"], never, Scope.Scope> =>
  Effect.gen(function* () {
    const given = Duration.decode(options.timeout ?? "30 seconds")
    const base = options.recovery === false || Duration.isZero(given) ? Duration.infinity : given
    const oneCaller = (yield* Effect.makeSemaphore(1)).withPermits(1)
    const closed = yield* Deferred.make<never, string>()
    let deadline = base
    /** The last call on the device. Each has its own fiber, so a late answer has no way to reach a later caller. */
    let inDevice: Fiber.RuntimeFiber<unknown, string> | undefined

    const unlessClosed = Effect.flatMap(Deferred.isDone(closed), (done) => (done ? failed(closedReason) : Effect.void))

    const callDevice = Effect.suspend(() =>
      // A call that could not be interrupted still has the device.
      Effect.zipRight(inDevice === undefined ? Effect.void : Fiber.await(inDevice), Effect.flatten(InsideDevice)).pipe(
        Effect.zipRight(backend.synchronize),
        Effect.catchAllCause((cause) => Effect.fail(summarize(Cause.squash(cause)))),
        Effect.interruptible,
        Effect.forkDaemon
      )
    )

    const giveUp = Effect.fnUntraced(function* (call: Fiber.RuntimeFiber<unknown, string>) {
      const group = yield* callersGroup
      const error = new StreamSyncTimeoutError({ ranks: group ? [group.rank] : [], timeout: deadline })
      deadline = Duration.times(deadline, growth)
      if (group !== undefined) yield* group.abort(error)
      const abort = Effect.catchAllCause(backend.abort ?? Effect.void, (cause) =>
        Effect.logWarning("the device could not be aborted", cause)
      )
      yield* Effect.zipRight(abort, Fiber.await(call)).pipe(
        Effect.disconnect,
        Effect.timeoutOption(options.abortTimeout ?? "5 seconds"),
        Effect.ensuring(backend.discard("the work was dropped after a timeout"))
      )
      return yield* error
    })

    const wait = Effect.fnUntraced(function* (call: Fiber.RuntimeFiber<unknown, string>) {
      const answer = Effect.catchAll(Effect.raceFirst(Fiber.join(call), closed), failed)
      const inTime = yield* Duration.isFinite(deadline) ? Effect.timeoutOption(answer, deadline) : Effect.asSome(answer)
      if (Option.isNone(inTime)) return yield* giveUp(call)
      deadline = base
    })

    const synchronize = Effect.zipRight(
      backend.catchUp === undefined ? unlessClosed : Effect.zipRight(unlessClosed, backend.catchUp),
      Effect.acquireUseRelease(callDevice, wait, (call) =>
        Effect.suspend(() => {
          if (inDevice?.unsafePoll() !== null) inDevice = call
          return Fiber.interruptFork(call)
        })
      )
    ).pipe(oneCaller, Effect.withSpan("DeviceStream.synchronize", { captureStackTrace: false }))

    const enqueue = <Args extends ReadonlyArray<unknown>, A>(kernel: (...args: Args) => A, ...args: Args) =>
      Effect.gen(function* () {
        yield* unlessClosed
        const outcome = yield* Deferred.make<Awaited<A>, string>()
        yield* backend.submit(kernel, args, outcome)
        const finish = Effect.unlessEffect(synchronize, Deferred.isDone(outcome))
        return { result: Effect.zipRight(finish, Effect.catchAll(outcome, failed)) }
      })

    const close = Effect.zipRight(Deferred.fail(closed, closedReason), backend.discard(closedReason))
    yield* Effect.addFinalizer(() => close)
    return { enqueue, synchronize, close, deadline: Effect.sync(() => deadline) }
  })
