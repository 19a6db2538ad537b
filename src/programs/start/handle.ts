import * as Cause from "effect/Cause"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as ExecutionStrategy from "effect/ExecutionStrategy"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import type * as Request from "effect/Request"
import type * as Schema from "effect/Schema"
import * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { type RequestError, ResizeError } from "../../errors/handle.js"
import { makeFeed } from "../../layers/journal/feed.js"
import { summarize } from "../../layers/worker/failure.js"
import { makeDispatcher } from "../../layers/worker-group/pool/dispatcher.js"
import type { JournalEntry } from "../../services/Journal.js"
import { Shutdown } from "../../services/Shutdown.js"
import type { DescribedJob } from "../launch/job.js"
import type { LaunchError } from "../launch/outcomes.js"
import { foldRun } from "../views/run.js"
import { type JobStatus, statusJson } from "../views/statusJson.js"
import { makeCall } from "./call.js"
import { makeSize } from "./size.js"

/**
 * A running job. `A` and `E` are its worker's result and error, and `EL` is what its layers can fail with. Closing the
 * scope that it was started in interrupts it.
 */
export interface Job<A, E = never, EL = never> {
  /** Waits for the job's end, and gives what `launch` would. Interrupting the wait leaves the job running. */
  readonly await: Effect.Effect<ReadonlyArray<A>, LaunchError<E> | EL>
  /** The job as it is now, in the shape of `regroup status --json`. */
  readonly status: Effect.Effect<JobStatus>
  /** The latest 1,024 events, and each new one until the job ends. Every run of the stream gets them all. */
  readonly events: Stream.Stream<JournalEntry>
  /**
   * Asks the job to stop, as a pre-emption does, and waits for its end. New calls are refused, and ranks may drain or
   * save within `shutdownTimeout`. `await` then fails with `JobInterruptedError`.
   */
  readonly stop: Effect.Effect<void>
  /** Changes the number of ranks on this node, with a free restart, and waits until they have been started. */
  readonly resize: (worldSize: number) => Effect.Effect<void, ResizeError>
  /**
   * Has a rank's `Inbox` answer the request, and waits while none has room. If that rank is lost, it fails with the root
   * cause, and a retry goes to another. Interrupting it interrupts the handler.
   */
  readonly call: <Req extends Schema.TaggedRequest.All>(
    request: Req
  ) => Effect.Effect<
    Request.Request.Success<Req>,
    Request.Request.Error<Req> | LaunchError<E> | RequestError,
    Schema.SerializableWithResult.Context<Req>
  >
}

const describeEnd = (exit: Exit.Exit<unknown, unknown>) =>
  Exit.isSuccess(exit) || Cause.isInterruptedOnly(exit.cause)
    ? "the job has ended"
    : `the job has ended with ${summarize(Cause.squash(exit.cause))}`

/** Runs the job until the scope closes. */
export const makeHandle = Effect.fnUntraced(function* ({ run, settings, typed }: DescribedJob) {
  const dispatcher = makeDispatcher()
  const size = yield* makeSize(settings.worldSize)
  const [feed, state] = [makeFeed(), foldRun()]
  const scope = yield* Effect.scope
  const outside = yield* Shutdown
  const asked = yield* Deferred.make<string>()
  const begun = yield* Effect.makeLatch()

  const onEntry = (entry: JournalEntry) => {
    state.apply(entry)
    feed.publish(entry)
    if (entry._tag === "JobStarted") begun.unsafeOpen()
  }
  const requested = Effect.tap(Effect.raceFirst(outside.requested, asked), () =>
    dispatcher.refuse("the job is stopping")
  )
  const fiber = yield* run({ controls: { ...size, aroundRanks: dispatcher.serve }, onEntry }).pipe(
    Effect.provideService(Shutdown, { ...outside, requested }),
    Effect.interruptible,
    Effect.forkScoped
  )
  fiber.addObserver((exit) => {
    dispatcher.close(describeEnd(exit))
    begun.unsafeOpen()
  })
  const ended = Fiber.await(fiber)
  yield* begun.await

  const events = Effect.gen(function* () {
    const subscription = yield* Scope.fork(yield* Effect.scope, ExecutionStrategy.sequential)
    const entries = yield* Scope.extend(feed.subscribe, subscription)
    yield* Effect.forkScoped(Effect.interruptible(Effect.zipRight(ended, Scope.close(subscription, Exit.void))))
    return entries
  })

  return {
    await: Effect.flatten(ended),
    status: Effect.clockWith((clock) =>
      Effect.sync(() => statusJson(state.at(clock.unsafeCurrentTimeMillis(), fiber.unsafePoll() === null)))
    ),
    events: Stream.unwrapScoped(events),
    stop: Effect.suspend(() => {
      dispatcher.refuse("the job is stopping")
      // A job whose ranks are still starting would end at once, and drop the calls that wait for them.
      const ask = Effect.zipRight(
        Effect.timeoutOption(dispatcher.attended, settings.shutdownTimeout),
        Deferred.succeed(asked, "the application")
      )
      return Effect.zipRight(Effect.forkIn(Effect.interruptible(ask), scope), Effect.asVoid(ended))
    }),
    resize: (worldSize: number) => {
      const tooLate = Effect.flatMap(ended, (exit) => new ResizeError({ worldSize, reason: describeEnd(exit) }))
      return Effect.suspend(() =>
        fiber.unsafePoll() === null ? Effect.raceFirst(size.resize(worldSize), tooLate) : tooLate
      )
    },
    call: makeCall(dispatcher, settings.hangWarn, typed)
  }
})
