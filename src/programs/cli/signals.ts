import { constants } from "node:os"
import { isatty } from "node:tty"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as PubSub from "effect/PubSub"
import * as Queue from "effect/Queue"
import * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import { isSignal } from "../../layers/platform/signals.js"
import type { Requests } from "../../services/Shutdown.js"
import { CommandFailed } from "./exit.js"
import { stopSignals } from "./run/values.js"
import { makeSentinel } from "./sentinel.js"

/** The shell's status for a process that a signal stopped. */
export const statusOf = (signal: string): number => (isSignal(signal) ? 128 + constants.signals[signal] : 1)

const userSignals: ReadonlyArray<NodeJS.Signals> = ["SIGUSR1", "SIGUSR2"]

/** Under `npx` or `timeout`, one Ctrl-C arrives twice within this time: from the terminal, and passed on. */
const echoMillis = 40

let lastStop: NodeJS.Signals | undefined

/** The signal that has asked this process to stop, if one has. */
export const stopSignal = (): NodeJS.Signals | undefined => lastStop

const listen = (signals: Iterable<NodeJS.Signals>, handle: (signal: NodeJS.Signals) => void) =>
  Effect.forEach(new Set(signals), (signal) =>
    Effect.acquireRelease(
      Effect.sync(() => process.on(signal, handle)),
      () => Effect.sync(() => process.off(signal, handle))
    )
  )

/** Interrupts a command that is not a job at the first signal, and lets its finalizers run. */
export const untilSignalled = <A, E, R>(command: Effect.Effect<A, E, R>): Effect.Effect<A, E | CommandFailed, R> =>
  Effect.scopedWith((scope) =>
    Effect.gen(function* () {
      const { requested } = yield* Scope.extend(shutdownRequests(stopSignals), scope)
      return yield* Effect.raceFirst(
        command,
        Effect.flatMap(requested, (signal) => new CommandFailed({ status: statusOf(signal) }))
      )
    })
  )

interface Signals extends Requests {
  /** Asks the job to stop, as SIGTERM does. */
  readonly preempt: () => void
  /** Each request to stop, and not only the first. */
  readonly stops: Stream.Stream<NodeJS.Signals>
}

/** Turns this process's signals into requests to the job. A job gives `warnings`: signals that it hears itself. */
export const shutdownRequests = (
  handled: ReadonlyArray<NodeJS.Signals>,
  warnings?: { readonly signals: ReadonlyArray<NodeJS.Signals>; readonly hear: (signal: NodeJS.Signals) => void }
): Effect.Effect<Signals, never, Scope.Scope> =>
  Effect.gen(function* () {
    const requested = yield* Deferred.make<string>()
    const hurried = yield* Deferred.make<void>()
    const forwarded = yield* PubSub.sliding<NodeJS.Signals>(16)
    const arrived = yield* Queue.sliding<NodeJS.Signals>(16)
    const stops = yield* Queue.sliding<NodeJS.Signals>(16)
    // Node resets the disposition that `nohup` sets, but `nohup` also takes every stream off the terminal.
    const detached = ![0, 1, 2].some(isatty)
    const clock = yield* Effect.clock
    let firstAt: number | undefined

    const stop = (signal: NodeJS.Signals) => {
      // Only a second Ctrl-C skips the grace period. Schedulers repeat SIGTERM, which must not cost the last checkpoint.
      const now = clock.unsafeCurrentTimeMillis()
      firstAt ??= now
      lastStop = signal
      stops.unsafeOffer(signal)
      const fromKeyboard = signal === "SIGINT" || signal === "SIGQUIT"
      if (fromKeyboard && now - firstAt > echoMillis) Deferred.unsafeDone(hurried, Effect.void)
      Deferred.unsafeDone(requested, Effect.succeed(signal))
    }

    const early = warnings?.signals ?? []
    yield* listen([...handled, ...early, ...userSignals, ...(detached ? ["SIGHUP" as const] : [])], (signal) => {
      if (early.includes(signal)) warnings?.hear(signal)
      else if (userSignals.includes(signal)) arrived.unsafeOffer(signal)
      else if (signal !== "SIGHUP" || !detached) stop(signal)
    })
    const underSlurm = warnings !== undefined && process.env.SLURM_JOB_ID !== undefined
    const ranksHave = underSlurm ? yield* makeSentinel : () => Effect.succeed(false)
    const passOn = (signal: NodeJS.Signals) => Effect.unlessEffect(forwarded.offer(signal), ranksHave(signal))
    yield* Effect.forkScoped(Effect.forever(Effect.flatMap(arrived.take, passOn)))
    return {
      requested: Deferred.await(requested),
      hurried: Deferred.await(hurried),
      forwarded: Stream.fromPubSub(forwarded),
      stops: Stream.fromQueue(stops),
      preempt: () => stop("SIGTERM")
    }
  })
