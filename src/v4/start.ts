import * as Effect3 from "effect/Effect"
import * as Effect from "effect4/Effect"
import type * as Scope from "effect4/Scope"
import type * as Stream from "effect4/Stream"
import { describeJob } from "../programs/launch/job.js"
import { makeHandle } from "../programs/start/handle.js"
import { eventsFromCore } from "./bridge/events.js"
import { fromCore, scopedFromCore } from "./bridge/fromCore.js"
import { callFromCore } from "./bridge/requests.js"
import type { JobError, ResizeError, WorkerGroupStartupFailedError } from "./errors.js"
import type { JournalEntry } from "./events.js"
import type { Call } from "./Inbox.js"
import { argumentsToCore } from "./launch/arguments.js"
import type {
  AnyOptions,
  FiberLaunchOptions,
  LaunchOptions,
  ProcessLaunchOptions,
  WorkerNeeds
} from "./launch/options.js"
import type { LaunchError } from "./preciseErrors.js"
import type { JobStatus, WorkerProgram } from "./shapes.js"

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
   * Has a rank's `Inbox` answer an `Rpc`, and waits while none has room. If that rank is lost, it fails with the root
   * cause, and a retry goes to another. Interrupting it interrupts the handler.
   */
  readonly call: Call<LaunchError<E>>
}

const hurried = <A, E, R>(effect: Effect3.Effect<A, E, R>) => fromCore(effect, { hurry: true })

/**
 * Starts a job as `launch` does, and gives a handle on it. The job runs until it ends or the scope closes.
 *
 * @example
 * ```ts
 * import { Effect } from "effect"
 * import { Inbox, start } from "effect-regroup/v4"
 *
 * const program = Effect.gen(function* () {
 *   const job = yield* start(Inbox.use((inbox) => inbox.stopping), { recovery: "one-for-one", restart: 5 })
 *   yield* job.resize(3)
 *   console.log((yield* job.status).ranks.length) // prints: 3
 *   yield* job.stop
 * })
 * await Effect.runPromise(Effect.scoped(program))
 * ```
 */
export function start<A, E, R, RS = never, RO = never, EZ = never, RZ = never, S = never, EW = never, RW = never>(
  worker: Effect.Effect<A, E, R>,
  options?: LaunchOptions<E | EW, RS, RO, EZ, RZ> &
    FiberLaunchOptions<NoInfer<A>, NoInfer<Exclude<E | EW, JobError>>, S, EW, RW>
): Effect.Effect<Job<A, E | EW, EZ>, WorkerGroupStartupFailedError, Scope.Scope | WorkerNeeds<R, S, RW> | RS | RO | RZ>
/** The same for a module, Python script or command, with one process for each rank. */
export function start<A = unknown, E = unknown, RS = never, RO = never, EZ = never, RZ = never>(
  worker: WorkerProgram,
  options?: LaunchOptions<E, RS, RO, EZ, RZ> & ProcessLaunchOptions<A, E>
): Effect.Effect<Job<A, E, EZ>, WorkerGroupStartupFailedError, Scope.Scope | RS | RO | RZ>
export function start(
  worker: Effect.Effect<unknown, unknown, unknown> | WorkerProgram,
  options: AnyOptions = {}
): Effect.Effect<unknown, unknown, unknown> {
  const described = Effect3.flatMap(argumentsToCore(worker, options), (args) => describeJob(...args))
  return Effect.map(scopedFromCore(Effect3.flatMap(described, makeHandle), { hurry: true }), (core) => ({
    await: fromCore(core.await),
    status: fromCore(core.status),
    events: eventsFromCore(core.events),
    stop: hurried(core.stop),
    resize: (worldSize: number) => hurried(core.resize(worldSize)),
    call: callFromCore(core.call)
  }))
}
