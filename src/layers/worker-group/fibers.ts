import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import * as Scope from "effect/Scope"
import * as Tracer from "effect/Tracer"
import { formatLimit, ranksThat } from "../../errors/format.js"
import { type Attempt, hostOf, type Verdict } from "../../services/Attempt.js"
import { defaultSettings } from "../../services/Settings.js"
import { type RecoveryMode, survives } from "../../services/survivors.js"
import { giveWayIfDue } from "../../services/turns.js"
import type { LocalWorkers, WorkerCommand, WorkerEvent, WorkerGroup } from "../../services/WorkerGroup.js"
import type { Link } from "../../services/WorkerLink.js"
import { makeInbox, type OpenInbox } from "../worker/inbox.js"
import { type Memory, makeMemory } from "../worker/rankState.js"
import { type Readiness, runSession, type Session, type WorkerServices } from "../worker/session.js"

export interface Options {
  readonly readiness?: Readiness | undefined
  readonly recovery?: RecoveryMode | undefined
  /** How often health checks run. */
  readonly monitorInterval?: Duration.DurationInput | undefined
  /** How long the workers' finalizers may take when the job is interrupted. */
  readonly shutdownTimeout?: Duration.DurationInput | undefined
}

/** How a rank ended, as a process would tell it. */
export interface RankExit {
  readonly code: number | null
  readonly signal: string | null
}

/**
 * Stands between the group and each rank's whole life in an attempt. The test kit uses it to change the `worker` and
 * the `link`, to put off `run`, or to cut it short with an exit of its own.
 */
export class AroundRank extends Context.Reference<AroundRank>()("effect-regroup/AroundRank", {
  defaultValue:
    (): ((session: Session, run: (session: Session) => Effect.Effect<RankExit>) => Effect.Effect<RankExit>) =>
    (session, run) =>
      run(session)
}) {}

const exitOf = (session: Session): Effect.Effect<RankExit> =>
  Effect.map(runSession(session), (ending) => ({ code: ending === "done" ? 0 : 1, signal: null }))

/** What stands in for a rank's process. */
interface Life {
  readonly scope: Scope.CloseableScope
  readonly memory: Memory
}

interface Running {
  readonly life: Life
  readonly inbox: OpenInbox
  readonly fiber: Fiber.RuntimeFiber<RankExit>
}

const newLife: Effect.Effect<Life> = Effect.flatMap(Scope.make(), (scope) =>
  Effect.map(Scope.extend(makeMemory, scope), (memory) => ({ scope, memory }))
)

const release = (life: Life) =>
  Effect.catchAllCause(Scope.close(life.scope, Exit.void), (cause) =>
    Effect.logWarning("a retained layer failed to close", cause)
  )

export const makeFiberGroup = <A, E, R>(
  effect: Effect.Effect<A, E, R>,
  options: Options
): Effect.Effect<WorkerGroup["Type"], never, Exclude<R, WorkerServices> | Scope.Scope> =>
  Effect.gen(function* () {
    const around = yield* AroundRank
    const outer = Context.omit(Tracer.ParentSpan)(yield* Effect.context<Exclude<R, WorkerServices>>())
    // Between them the two contexts hold all of R, which TypeScript cannot work out for a generic R.
    const worker = Effect.mapInputContext(
      effect,
      (inner: Context.Context<WorkerServices>) => Context.merge(outer, inner) as Context.Context<R>
    )
    const readiness = options.readiness ?? "auto"
    const monitorInterval = Duration.decode(options.monitorInterval ?? defaultSettings.monitorInterval)
    const shutdownTimeout = Duration.decode(options.shutdownTimeout ?? defaultSettings.shutdownTimeout)

    const survivors = new Map<number, Life>()
    const releaseSurvivors = Effect.suspend(() => {
      const lives = [...survivors.values()]
      survivors.clear()
      return Effect.forEach(lives, release, { discard: true })
    })
    yield* Effect.addFinalizer(() => releaseSurvivors)

    const start = (attempt: Attempt): Effect.Effect<LocalWorkers, never, Scope.Scope> =>
      Effect.gen(function* () {
        const events = yield* Mailbox.make<WorkerEvent>()
        const running = new Map<number, Running>()
        const whereabouts = new Map<number, () => string | undefined>()

        for (const rank of attempt.ranks) {
          const kept = survivors.get(rank)
          survivors.delete(rank)
          const life = kept ?? (yield* newLife)
          const inbox = yield* makeInbox
          const send: Link["send"] = (message) => {
            const offer = events.offer({ _tag: "Said", rank, message })
            // A rank that only works and reports never has to wait.
            return message._tag === "Report" ? Effect.zipRight(offer, giveWayIfDue) : offer
          }
          const link: Link = { inbox, send }
          const session: Session = {
            ...{ rank, attempt: attempt.number, host: hostOf(attempt, rank), link, worker },
            ...{ memory: life.memory, readiness, monitorInterval, onStart: (where) => whereabouts.set(rank, where) }
          }
          yield* events.offer({ _tag: "Started", rank, mustBeReady: true, warm: kept !== undefined, onTrial: false })
          const fiber = yield* Effect.forkDaemon(Effect.interruptible(around(session, exitOf)))
          fiber.addObserver((exit) => {
            const stopped = Exit.isFailure(exit) && Cause.isInterruptedOnly(exit.cause)
            const status = Exit.getOrElse(exit, () => ({
              code: stopped ? null : 1,
              signal: stopped ? "SIGTERM" : null
            }))
            const lastOutput = Exit.isFailure(exit) && !stopped ? Cause.pretty(exit.cause) : ""
            events.unsafeOffer({ _tag: "Exited", rank, ...status, lastOutput, outOfMemory: false })
          })
          running.set(rank, { life, inbox, fiber })
        }
        yield* releaseSurvivors

        const inspect = (rank: number) => {
          const gone = running.get(rank)?.fiber.unsafePoll() !== null
          const stack = gone ? undefined : whereabouts.get(rank)?.()
          return events.unsafeOffer({ _tag: "Inspected", rank, state: gone ? "gone" : "sleeping", stack })
        }
        const command = (command: WorkerCommand) =>
          Effect.sync(() => {
            for (const rank of command.ranks) {
              if (command._tag === "Send") running.get(rank)?.inbox.deliver(command.message)
              else if (running.has(rank)) inspect(rank)
            }
          })

        const stop = (verdict: Verdict | undefined, grace: Duration.Duration) =>
          Effect.gen(function* () {
            const ranks = [...running]
            running.clear()
            if (ranks.length === 0) return
            const left = new Set(ranks.map(([rank]) => rank))
            const retire = ([rank, { fiber, life }]: [number, Running]) =>
              Effect.gen(function* () {
                const exit = yield* Fiber.interrupt(fiber)
                // As a process would be, a rank that was killed or had finished is gone.
                const gone = Exit.isSuccess(exit) && (exit.value.signal !== null || exit.value.code === 0)
                const keep = options.recovery === "in-place" && !gone && left.has(rank) && survives(rank, verdict)
                if (keep) survivors.set(rank, life)
                else yield* release(life)
                left.delete(rank)
              })
            const retiring = yield* Effect.forkDaemon(
              Effect.forEach(ranks, retire, { concurrency: "unbounded", discard: true })
            )
            const ended = yield* Effect.interruptible(Effect.timeoutOption(Fiber.await(retiring), grace))
            if (Option.isSome(ended)) return
            // Nothing can force a fiber. Its link leads to a closed attempt, so it cannot disturb the next.
            const stuck = ranksThat([...left], "has not stopped, and is", "have not stopped, and are")
            left.clear()
            yield* Effect.logWarning(`${stuck} left behind. ${formatLimit("shutdownTimeout", grace)}`)
          })
        // The stop runs on its own fiber, so that an interrupt in the middle of it still waits for the finalizers.
        let stopping: Fiber.RuntimeFiber<void> | undefined
        const stopOnce = (verdict: Verdict | undefined, grace: Duration.Duration) =>
          Effect.gen(function* () {
            stopping ??= yield* Effect.forkDaemon(stop(verdict, grace))
            yield* Fiber.join(stopping)
          }).pipe(Effect.uninterruptible)
        yield* Effect.addFinalizer(() => stopOnce(undefined, shutdownTimeout))
        return { events, command, stop: stopOnce }
      }).pipe(Effect.uninterruptible)

    return { start }
  })
