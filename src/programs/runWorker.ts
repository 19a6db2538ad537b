import { hostname } from "node:os"
import * as Cause from "effect/Cause"
import * as Config from "effect/Config"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberId from "effect/FiberId"
import type * as Layer from "effect/Layer"
import type { JobError } from "../errors/job.js"
import { standbyModule } from "../layers/platform/assets.js"
import { toJobError } from "../layers/worker/failure.js"
import { announceLoaded, awaitAssignment, poolVariables } from "../layers/worker/pool.js"
import { type Memory, makeMemory } from "../layers/worker/rankState.js"
import { type Ending, type Readiness, runSession, type WorkerServices } from "../layers/worker/session.js"
import { socketLink } from "../layers/worker/socket.js"
import { joinApplication } from "../layers/worker/telemetry.js"
import { withWorkerLayer } from "../layers/worker/workerLayer.js"
import { workerVariables } from "../services/Protocol.js"
import type { Link } from "../services/WorkerLink.js"
import { encodeResult, encodingFailures, type Schemas } from "./launch/outcomes.js"

export interface RunWorkerOptions<A, E, AI = A, EI = E, S = never, EW = never> extends Schemas<A, E, AI, EI> {
  /** `manual`: the worker calls `monitor.ready` itself. By default it is ready once its Effect has started. */
  readonly readiness?: Readiness | undefined
  /** Built in each attempt, on the worker's services. It may replace them, and add others. */
  readonly workerLayer?: Layer.Layer<S, EW, WorkerServices> | undefined
}

const place = Config.all({
  socket: Config.string(workerVariables.socket),
  attempt: Config.integer(workerVariables.attempt),
  rank: Config.integer("RANK")
})

const onProcess = <Args extends ReadonlyArray<unknown>>(event: string, listener: (...args: Args) => void) =>
  Effect.acquireRelease(
    Effect.sync(() => process.on(event, listener)),
    () => Effect.sync(() => process.off(event, listener))
  )

/** Once a worker has used `shouldStop` in an attempt, SIGTERM asks the whole job to stop, and the worker runs on. */
const sigterm: { passOn: (() => void) | undefined; passedOn: boolean } = { passOn: undefined, passedOn: false }

const runAttempt = <A, E, AI, EI>(
  effect: Effect.Effect<A, unknown, WorkerServices>,
  options: RunWorkerOptions<A, E, AI, EI>,
  memory: Memory
) =>
  Effect.gen(function* () {
    const { attempt, rank, socket } = yield* place
    const identity = { rank, attempt, host: hostname() }
    const line = yield* socketLink(socket, attempt)
    const { inbox, send } = encodingFailures(line, options.error)
    const link: Link = {
      inbox,
      send: (message) => {
        if (message._tag === "WatchStop")
          sigterm.passOn = () => line.unsafeSend({ _tag: "Signalled", signal: "SIGTERM" })
        return send(message)
      }
    }
    // A throw in a timer or a promise is outside every fiber, and Node ends the process once this returns.
    yield* onProcess("uncaughtExceptionMonitor", (error: unknown) => {
      if (process.listenerCount("uncaughtException") > 0) return
      line.unsafeSend({ _tag: "Fail", error: toJobError(identity, Cause.die(error)), retry: true })
    })
    const worker = Effect.flatMap(effect, (result) => encodeResult(result, options.success))
    return yield* runSession({
      ...identity,
      link,
      worker,
      memory,
      readiness: options.readiness ?? "auto",
      pid: process.pid,
      join: (telemetry) => joinApplication(line, telemetry)
    })
  }).pipe(Effect.scoped)

const supervised = <A, E, AI, EI>(
  effect: Effect.Effect<A, unknown, WorkerServices>,
  options: RunWorkerOptions<A, E, AI, EI>
) =>
  Effect.gen(function* () {
    const memory = yield* makeMemory
    yield* announceLoaded(standbyModule())
    while (true) {
      const ending: Ending = yield* runAttempt(effect, options, memory)
      sigterm.passOn = undefined
      if (ending === "done") return 0
      // It may have been the teardown's own signal, arriving before its message.
      if (sigterm.passedOn) return 1
      if (process.env[poolVariables.inPlace] !== "1" || !(yield* awaitAssignment)) return 1
    }
  }).pipe(Effect.scoped)

/** With no supervisor, as under a debugger, the worker is a group of one. */
const alone = (effect: Effect.Effect<unknown, unknown, WorkerServices>, readiness: Readiness | undefined) =>
  Effect.promise(() => import("./launch.js")).pipe(
    Effect.flatMap(({ launch }) => launch(effect, { worldSize: 1, readiness })),
    Effect.as(0),
    Effect.catchAll((error) =>
      Effect.as(Effect.logError(error._tag === "UserExceptionWithTraceback" ? error.traceback : error.message), 1)
    )
  )

/**
 * The entry point of a worker process: runs the Effect as this process's rank, and then ends the process. SIGTERM,
 * SIGINT and SIGHUP interrupt it, so its finalizers run.
 *
 * @example
 * ```ts
 * import { Effect, Schema } from "effect"
 * import { Collective, runWorker } from "effect-regroup"
 *
 * // Give this module to `launch`, with the same Schema.
 * runWorker(Effect.flatMap(Collective, (group) => group.allReduce(1)), { success: Schema.Number })
 * ```
 */
export const runWorker = <A, E, AI = A, DE = unknown, EI = DE, S = never, EW = never>(
  worker: Effect.Effect<A, E, WorkerServices | NoInfer<S>> &
    ([Exclude<E | EW, JobError>] extends [DE]
      ? unknown
      : { readonly "the error Schema must also cover": Exclude<E | EW, JobError | DE> }),
  { workerLayer, ...options }: RunWorkerOptions<A, DE, AI, EI, S, EW> = {}
): void => {
  const effect = withWorkerLayer(worker, workerLayer)
  const fiber = Effect.runFork(
    process.env[workerVariables.socket] === undefined ? alone(effect, options.readiness) : supervised(effect, options)
  )
  let signalled: NodeJS.Signals | undefined
  const interrupt = (signal: NodeJS.Signals) => {
    if (signal === "SIGTERM" && sigterm.passOn !== undefined) {
      sigterm.passedOn = true
      return sigterm.passOn()
    }
    signalled ??= signal
    fiber.unsafeInterruptAsFork(FiberId.none)
  }
  for (const signal of ["SIGTERM", "SIGINT", "SIGHUP"] as const) process.on(signal, interrupt)

  fiber.addObserver((exit) => {
    if (Exit.isFailure(exit) && !Cause.isInterruptedOnly(exit.cause)) console.error(Cause.pretty(exit.cause))
    // Dying of the signal itself tells the supervisor what happened.
    if (signalled !== undefined) process.removeAllListeners(signalled).kill(process.pid, signalled)
    else process.exit(Exit.getOrElse(exit, () => 1))
  })
}
