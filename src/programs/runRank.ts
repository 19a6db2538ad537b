import { hostname } from "node:os"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"
import type { JobError } from "../errors/job.js"
import { makeInbox } from "../layers/worker/inbox.js"
import { makeMemory } from "../layers/worker/rankState.js"
import { runSession, type WorkerServices } from "../layers/worker/session.js"
import { withWorkerLayer } from "../layers/worker/workerLayer.js"
import type { SupervisorMessage, WorkerMessage } from "../services/Protocol.js"
import { encodeResult, encodingFailures } from "./launch/outcomes.js"
import type { RunWorkerOptions } from "./runWorker.js"

/** A rank's connection to its `WorkerGroup`, for one attempt. Messages must keep their order in each direction. */
export interface RankConnection {
  readonly rank: number
  readonly attempt: number
  /** It must not wait for the supervisor. The group passes each message on as a `Said` event. */
  readonly send: (message: WorkerMessage) => Effect.Effect<void>
  /** The messages of the group's `Send` commands. A `Teardown`, or the end of the stream, interrupts the worker. */
  readonly messages: Stream.Stream<SupervisorMessage>
  /** Runs once the worker has ended, and its last message has been sent. */
  readonly close?: Effect.Effect<void> | undefined
}

/**
 * The worker's side of a `WorkerGroup` of one's own: `runWorker` over any transport. It runs the worker once for each
 * connection, and keeps what the worker retains from one to the next. It gives the rank's exit code: 0 as soon as the
 * worker has succeeded, or 1 when the connections end.
 *
 * @example
 * ```ts no-run
 * import { Effect, Stream } from "effect"
 * import { Collective, type RankConnection, runRank } from "effect-regroup"
 *
 * const worker = Effect.flatMap(Collective, (group) => group.allReduce(1))
 * export const serve = (connection: RankConnection) => runRank(worker, Stream.make(connection))
 * ```
 */
export const runRank = <A, E, AI = A, DE = unknown, EI = DE, S = never, EW = never>(
  effect: Effect.Effect<A, E, WorkerServices | NoInfer<S>> & (Exclude<E | EW, JobError> extends DE ? unknown : never),
  connections: Stream.Stream<RankConnection>,
  options: RunWorkerOptions<A, DE, AI, EI, S, EW> = {}
): Effect.Effect<0 | 1> =>
  Effect.gen(function* () {
    const memory = yield* makeMemory
    const worker = Effect.flatMap(withWorkerLayer(effect, options.workerLayer), (result) =>
      encodeResult(result, options.success)
    )
    const runAttempt = ({ attempt, close, messages, rank, send }: RankConnection) =>
      Effect.gen(function* () {
        const inbox = yield* makeInbox
        yield* Stream.runForEach(messages, (message) => Effect.sync(() => inbox.deliver(message))).pipe(
          Effect.tapDefect((cause) => Effect.logError("a rank's connection failed", cause)),
          Effect.ensuring(Effect.sync(inbox.end)),
          Effect.forkScoped
        )
        const link = encodingFailures({ inbox, send }, options.error)
        const readiness = options.readiness ?? "auto"
        return yield* runSession({ rank, attempt, host: hostname(), pid: process.pid, link, worker, memory, readiness })
      }).pipe(Effect.scoped, Effect.ensuring(close ?? Effect.void))

    return yield* connections.pipe(
      Stream.mapEffect(runAttempt),
      Stream.takeUntil((ending) => ending === "done"),
      Stream.runFold(1, (_: 0 | 1, ending): 0 | 1 => (ending === "done" ? 0 : 1))
    )
  }).pipe(Effect.scoped)
