import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as Deferred from "effect/Deferred"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Option from "effect/Option"
import * as Scope from "effect/Scope"
import type * as Tracer from "effect/Tracer"
import type { JobError } from "../../errors/job.js"
import { Monitor } from "../../services/Monitor.js"
import { protocolVersion, type SupervisorMessage } from "../../services/Protocol.js"
import { rankSpan, type Telemetry } from "../../services/protocol/telemetry.js"
import { defaultSettings } from "../../services/Settings.js"
import type { Link, RankIdentity } from "../../services/WorkerLink.js"
import { withBranches } from "./branches.js"
import { makeCollective } from "./collective.js"
import { toJobError } from "./failure.js"
import type { Memory } from "./rankState.js"
import type { Handlers } from "./requests.js"
import { makeRouter } from "./router.js"
import { makeServices, type WorkerServices } from "./services.js"

export type { WorkerServices }

/** `manual`: the worker calls `monitor.ready` itself. `auto`: it is ready once its Effect has started. */
export type Readiness = "auto" | "manual"

type Around = <A, E, R>(effect: Effect.Effect<A, E, R>) => Effect.Effect<A, E, R>

export interface Session extends RankIdentity {
  readonly link: Link
  readonly worker: Effect.Effect<unknown, unknown, WorkerServices>
  readonly memory: Memory
  readonly readiness: Readiness
  /** How often health checks run, if not with each heartbeat. */
  readonly monitorInterval?: Duration.Duration
  readonly pid?: number
  /** How a process joins its application's trace and logger, if it is asked to. */
  readonly join?: (telemetry: Telemetry) => Around
  /** Hears of the worker's fiber, so that it can be asked where it is. */
  readonly onStart?: (whereabouts: () => string | undefined) => void
}

/** `stopped` is for a worker that the supervisor, or the loss of it, cut short. */
export type Ending = "done" | "failed" | "stopped"

/** Of the worker and its requests' handlers. */
const maxPlaces = 8

/** A fiber has no stack to read, but its spans say where it is. The innermost comes last. */
const spansOf = (span: Tracer.AnySpan | undefined): ReadonlyArray<string> =>
  span?._tag !== "Span" || span.name === rankSpan
    ? []
    : [...spansOf(Option.getOrUndefined(span.parent)), `  in ${span.name}`]

/** One rank's part in one attempt, the same for a fiber and a process: greet, run the worker, say how it ended. */
export const runSession = (session: Session): Effect.Effect<Ending> =>
  Effect.gen(function* () {
    const { attempt, host, link, pid, rank } = session
    const { on, route } = makeRouter()
    const welcomed = yield* Deferred.make<Extract<SupervisorMessage, { _tag: "Welcome" }> | undefined>()
    const listening = yield* Effect.makeLatch()
    const over = yield* Deferred.make<Ending>()
    let reason = "the attempt is over"

    const stop = (why: string) =>
      Effect.suspend(() => {
        reason = why
        return Effect.zipRight(Deferred.succeed(over, "stopped"), Deferred.succeed(welcomed, undefined))
      })
    const hear = (message: SupervisorMessage): Effect.Effect<unknown> => {
      if (message._tag === "Teardown") return stop(message.reason)
      // What follows the greeting must wait until the services have their handlers in place.
      if (message._tag === "Welcome") return Effect.zipRight(Deferred.succeed(welcomed, message), listening.await)
      return route(message)
    }
    const next = Effect.flatMap(link.inbox.take, hear)
    // Not `forever`, which would yield after each message.
    yield* Effect.whileLoop({ while: () => true, body: () => next, step: () => {} }).pipe(
      Effect.catchTag("NoSuchElementException", () => stop("the supervisor has gone")),
      Effect.forkScoped
    )
    yield* link.send({ _tag: "Hello", version: protocolVersion, rank, pid, client: "effect" })
    const welcome = yield* welcomed
    if (welcome === undefined) return "stopped"

    let toldToStop = false
    const send: Link["send"] = (message) => {
      toldToStop ||= message._tag === "Stopping"
      return link.send(message)
    }
    const workerLink = { rank, attempt, host, worldSize: welcome.worldSize, send, on }
    yield* on("WorldResized", ({ worldSize }) => Effect.sync(() => void Object.assign(workerLink, { worldSize })))
    const collective = yield* makeCollective(workerLink)
    link.inbox.shortcut(collective.release)
    const monitorInterval = session.monitorInterval ?? welcome.heartbeat ?? defaultSettings.monitorInterval
    const pulse = { heartbeat: welcome.heartbeat, monitorInterval }
    const scope = yield* Scope.make()
    const handlers: Handlers = new Set()
    const services = Context.add(
      yield* makeServices(workerLink, collective.service, session.memory, pulse, handlers),
      Scope.Scope,
      scope
    )
    const monitor = Context.get(services, Monitor)

    const blame = (error: JobError) =>
      error._tag === "CollectiveAbortedError" ? (collective.abortedBy() ?? error) : error
    const report = (cause: Cause.Cause<unknown>) => {
      const error = blame(toJobError(session, cause))
      // A value that is too large would be as large in the next attempt.
      const retry = error._tag !== "CollectiveUsageError" || error.limit === undefined
      return link.send({ _tag: "Fail", error, retry })
    }

    // A failure is told before the worker's scope closes, so a slow or failing finalizer neither delays nor hides it.
    const conclude = (ending: Exit.Exit<unknown, unknown>) =>
      Effect.gen(function* () {
        const stopped = yield* Deferred.isDone(over)
        // `steps` interrupts a worker that has saved for a stop.
        const leaves = toldToStop && !stopped && Exit.isFailure(ending) && Cause.isInterruptedOnly(ending.cause)
        const exit = leaves ? Exit.void : ending
        if (Exit.isFailure(exit) && !(stopped && Cause.isInterruptedOnly(exit.cause))) yield* report(exit.cause)
        const closed = yield* Effect.exit(Scope.close(scope, ending))
        if (Exit.isFailure(closed)) yield* report(closed.cause)
        else if (Exit.isSuccess(exit)) yield* link.send({ _tag: "Done", result: exit.value })
        yield* Deferred.succeed(over, Exit.isSuccess(exit) && Exit.isSuccess(closed) ? "done" : "failed")
      })

    const joined = welcome.telemetry && session.join?.(welcome.telemetry)
    const traced = joined ?? Effect.withSpan(rankSpan, { attributes: { rank, attempt }, captureStackTrace: false })
    const work = (session.readiness === "auto" ? Effect.zipRight(monitor.ready, session.worker) : session.worker).pipe(
      Effect.provide(services),
      withBranches,
      Effect.annotateLogs({ rank }),
      traced,
      Effect.interruptible,
      Effect.exit,
      Effect.flatMap(conclude),
      // A rank that cannot even say how it ended must still end.
      Effect.catchAllCause((cause) => Deferred.failCause(over, cause))
    )
    const fiber = yield* Effect.acquireRelease(Effect.forkDaemon(work), (fiber) =>
      Effect.gen(function* () {
        yield* Deferred.succeed(over, "stopped")
        // Waiters are interrupted first. Only those that cannot be, such as finalizers, see their group aborted.
        yield* Fiber.interruptAsFork(fiber, yield* Effect.fiberId)
        yield* route({ _tag: "Teardown", reason })
        yield* Fiber.await(fiber)
      })
    )
    const whereabouts = () => {
      const places = new Set([fiber, ...handlers].map(({ currentSpan }) => spansOf(currentSpan).join("\n")))
      return [...places].filter(Boolean).slice(0, maxPlaces).join("\n") || undefined
    }
    session.onStart?.(whereabouts)
    yield* on("StackRequest", () => link.send({ _tag: "Stack", text: whereabouts() ?? "" }))
    yield* listening.open
    return yield* over
  }).pipe(Effect.scoped)
