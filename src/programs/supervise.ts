import * as Cause from "effect/Cause"
import * as Clock from "effect/Clock"
import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Mailbox from "effect/Mailbox"
import * as Option from "effect/Option"
import * as Schedule from "effect/Schedule"
import { describeResize } from "../errors/format.js"
import { type JobError, JobInterruptedError } from "../errors/job.js"
import { withoutStacks, withStacks } from "../errors/stacks.js"
import type { Attempt, Verdict } from "../services/Attempt.js"
import { Devices } from "../services/Devices.js"
import { type JobEvent, Journal } from "../services/Journal.js"
import { type Judge, Rendezvous } from "../services/Rendezvous.js"
import { defaultSettings } from "../services/Settings.js"
import { Shutdown } from "../services/Shutdown.js"
import { SnapshotStore } from "../services/SnapshotStore.js"
import { withTurns } from "../services/turns.js"
import { Watchdog } from "../services/Watchdog.js"
import { type LocalWorkers, type WorkerEvent, WorkerGroup } from "../services/WorkerGroup.js"
import { apart } from "./apart.js"
import { makeDecide } from "./decide.js"
import { rememberCheckpoints } from "./lastCheckpoint.js"

export interface SuperviseOptions<R = never> {
  /** Gets each failed attempt's root cause. By default there are no restarts. */
  readonly restart?: Schedule.Schedule<unknown, JobError, R> | undefined
  /** The grace period between asking the workers to stop and forcing them. 30 seconds by default. */
  readonly shutdownTimeout?: Duration.DurationInput | undefined
}

type JobStarted = Extract<JobEvent, { _tag: "JobStarted" }>

/** A request to stop, and when it came. */
type Stop = Deferred.Deferred<{ readonly signal: string; readonly at: number }>

const span = (name: string) => Effect.withSpan(`regroup.${name}`, { captureStackTrace: false })

/**
 * Runs attempts until one succeeds, with the ranks' results, or the schedule gives up, with the root cause.
 *
 * @example
 * ```ts
 * import { Effect, Layer } from "effect"
 * import { FiberWorkerGroup, FixedDevices, LocalRendezvous, MemoryJournal, RuleWatchdog, supervise } from "effect-regroup"
 *
 * const layers = Layer.mergeAll(
 *   FiberWorkerGroup.layer(Effect.succeed("done")),
 *   RuleWatchdog.layer({}),
 *   LocalRendezvous.layer(),
 *   FixedDevices.layer(1)
 * ).pipe(Layer.provideMerge(MemoryJournal.layer()))
 * console.log(await Effect.runPromise(Effect.provide(supervise({}), layers))) // prints: [ 'done' ]
 * ```
 */
export const supervise = <R = never>(
  options: SuperviseOptions<R> = {}
): Effect.Effect<ReadonlyArray<unknown>, JobError, WorkerGroup | Watchdog | Rendezvous | Devices | Journal | R> =>
  runAttempts(options, { pauses: true })

/** Without `pauses`, the group itself holds a restarted rank back for as long as the verdict says. */
export const runAttempts = <R>(
  options: SuperviseOptions<R>,
  { about, pauses }: { readonly pauses: boolean; readonly about?: Omit<JobStarted, "_tag" | "runId"> }
): ReturnType<typeof supervise<R>> =>
  Effect.gen(function* () {
    const journal = yield* Journal
    const decide = yield* makeDecide(options.restart ?? Schedule.stop)
    const grace = Duration.decode(options.shutdownTimeout ?? defaultSettings.shutdownTimeout)
    const stop = yield* listenForStop
    const remembering = rememberCheckpoints(journal)
    // Ranks that start one by one share no batch.
    const onStart = pauses ? warnOfResizes(journal) : () => Effect.void

    yield* journal.record({ _tag: "JobStarted", runId: journal.runId, ...about })
    while (true) {
      const { outcome, restartAfter } = yield* apart(runAttempt(decide, stop, grace, remembering, onStart))
      if (outcome._tag === "Succeeded") return outcome.results
      if (outcome._tag === "Interrupted") return yield* new JobInterruptedError({ ranks: [], signal: outcome.signal })
      if (outcome._tag === "Failed" && restartAfter === null) return yield* withStacks(outcome)
      if (pauses && restartAfter !== null && !Duration.isZero(restartAfter))
        yield* unlessStopped(Effect.sleep(restartAfter), stop)
    }
  }).pipe(
    Effect.scoped,
    Effect.onError((cause) => finish(options.shutdownTimeout ?? defaultSettings.shutdownTimeout, cause)),
    Effect.onExit((exit) => recordNews("end", jobEnded(exit))),
    span("supervise"),
    withTurns
  )

const runAttempt = (
  decide: Judge["decide"],
  stop: Stop,
  grace: Duration.Duration,
  remembering: ReturnType<typeof rememberCheckpoints>,
  onStart: (attempt: Attempt) => Effect.Effect<void>
) =>
  Effect.gen(function* () {
    const [group, watchdog, rendezvous, devices, journal, shutdown] = yield* services

    const placement = yield* unlessStopped(devices.place, stop)
    const prepare = Effect.suspend(() => group.prepare?.(placement) ?? Effect.void)
    const membership = yield* unlessStopped(rendezvous.join(placement, prepare), stop).pipe(span("join"))
    if (!("attempt" in membership)) return membership
    const { attempt } = membership
    const { nodes, number, worldSize } = attempt
    yield* Effect.annotateCurrentSpan({ attempt: number, worldSize })
    yield* Effect.acquireRelease(journal.record({ _tag: "AttemptStarted", attempt: number, worldSize, nodes }), () =>
      journal.record({ _tag: "AttemptEnded", attempt: number })
    )

    yield* onStart(attempt)

    const workers = yield* unlessStopped(devices.check, stop).pipe(
      Effect.andThen(group.start(attempt, placement)),
      span("start"),
      Effect.catchTag("JobInterruptedError", () => noWorkers([])),
      Effect.catchAll((error) => noWorkers([{ _tag: "Faulted", error }])),
      Effect.flatMap(remembering)
    )
    const interruption = Effect.map(stop, ({ signal }) => ({ _tag: "Interrupted", signal }) as const)
    yield* Effect.forkScoped(
      Effect.tap(interruption, (reason) => workers.events.offer({ _tag: "StopRequested", reason }))
    )

    const verdict: Verdict = yield* Effect.raceFirst(
      membership.settle(workers, { watch: (all) => watchdog.watch(attempt, all), decide }),
      Effect.raceFirst(shutdown.hurried, overdue(grace, stop)).pipe(
        Effect.andThen(interruption),
        Effect.map((outcome) => ({ outcome, restartAfter: null }))
      )
    )
    yield* Effect.annotateCurrentSpan("outcome", verdict.outcome._tag)
    // Until its stack has been read, an error holds on to the frames that made it, and so to its whole attempt.
    if (verdict.outcome._tag === "Failed") void verdict.outcome.error.stack
    yield* recordNews("verdict", { _tag: "AttemptDecided", attempt: number, verdict: withoutResults(verdict) })
    if (verdict.restartAfter === null) yield* sayEnding
    yield* workers.stop(verdict, yield* graceLeft(grace, stop)).pipe(span("stop"))
    return verdict
  }).pipe(Effect.scoped, span("attempt"))

const recordNews = (news: "verdict" | "end", event: Extract<JobEvent, { _tag: "AttemptDecided" | "JobEnded" }>) =>
  Effect.flatMap(Effect.all([Journal, Rendezvous]), ([journal, { speaksOf }]) =>
    journal.record(speaksOf?.(news) === false ? { ...event, echo: true } : event)
  )

const warnOfResizes = (journal: Journal["Type"]) => {
  let last = journal.lastWorldSize
  return ({ nodeRank, number: attempt, worldSize }: Attempt) => {
    const before = last ?? worldSize
    last = worldSize
    if (before === worldSize || nodeRank !== 0) return Effect.void
    const message = describeResize(before, worldSize)
    return journal.record({ _tag: "Notice", level: "warning", topic: "world-size", message, attempt })
  }
}

const sayEnding = Effect.ignore(Effect.flatMap(Effect.serviceOptional(SnapshotStore), (store) => store.ending))

/** A large snapshot takes long to save, so only a job that is being stopped gives up on it, after a grace period. */
const finish = Effect.fnUntraced(function* (grace: Duration.DurationInput, cause: Cause.Cause<unknown>) {
  const [watchdog, journal, shutdown] = yield* Effect.all([Watchdog, Journal, Shutdown])
  if (watchdog.finish === undefined) return
  const stopped = Cause.isInterruptedOnly(cause) ? Effect.void : shutdown.requested
  const message = "the job ended before its last snapshot was on disk: see --shutdown-timeout (shutdownTimeout)"
  const saving = yield* Effect.fork(Effect.interruptible(watchdog.finish))
  const impatient = yield* Effect.raceFirst(Effect.zipRight(stopped, Effect.sleep(grace)), shutdown.hurried).pipe(
    Effect.zipRight(Fiber.interrupt(saving)),
    Effect.interruptible,
    Effect.fork
  )
  const exit = yield* Effect.zipLeft(Fiber.await(saving), Fiber.interrupt(impatient))
  yield* Exit.isInterrupted(exit)
    ? journal.record({ _tag: "Notice", level: "warning", topic: "snapshot", message })
    : exit
})

const services = Effect.all([WorkerGroup, Watchdog, Rendezvous, Devices, Journal, Shutdown])

const listenForStop = Effect.gen(function* () {
  const shutdown = yield* Shutdown
  const stop: Stop = yield* Deferred.make<{ readonly signal: string; readonly at: number }>()
  yield* Effect.all({ signal: shutdown.requested, at: Clock.currentTimeMillis }).pipe(
    Effect.intoDeferred(stop),
    Effect.forkScoped
  )
  return stop
})

const unlessStopped = <A, E, R>(effect: Effect.Effect<A, E, R>, stop: Stop) => {
  const stopped = Effect.flatMap(stop, ({ signal }) => new JobInterruptedError({ ranks: [], signal }))
  return Effect.flatMap(Deferred.isDone(stop), (done) => (done ? stopped : Effect.raceFirst(effect, stopped)))
}

/** There is one grace period: the time that the workers took to save counts against it. */
const graceLeft = Effect.fnUntraced(function* (grace: Duration.Duration, stop: Stop) {
  if (!(yield* Deferred.isDone(stop))) return grace
  const spent = (yield* Clock.currentTimeMillis) - (yield* stop).at
  return Duration.millis(Math.max(0, Duration.toMillis(grace) - spent))
})

/** The watchdog ends a stopping attempt with its grace period. But it may be on another node, or the store may be stuck. */
const overdue = (grace: Duration.Duration, stop: Stop) =>
  Deferred.await(stop).pipe(
    Effect.zipRight(graceLeft(grace, stop)),
    Effect.flatMap((left) => Effect.sleep(Duration.sum(left, "3 seconds")))
  )

/** Stands in for workers that never started, so that the other nodes hear why in the usual way. */
const noWorkers = Effect.fnUntraced(function* (reasons: ReadonlyArray<WorkerEvent>) {
  const events = yield* Mailbox.make<WorkerEvent>()
  yield* events.offerAll(reasons)
  const workers: LocalWorkers = { events, command: () => Effect.void, stop: () => Effect.void }
  return workers
})

const withoutResults = (verdict: Verdict): Verdict =>
  verdict.outcome._tag === "Succeeded" ? { ...verdict, outcome: { _tag: "Succeeded", results: [] } } : verdict

const jobEnded = (exit: Exit.Exit<unknown, JobError>): Extract<JobEvent, { _tag: "JobEnded" }> => {
  if (Exit.isSuccess(exit)) return { _tag: "JobEnded", status: "succeeded" }
  const error = Option.getOrUndefined(Cause.failureOption(exit.cause))
  const interrupted = error === undefined ? !Cause.isDie(exit.cause) : error._tag === "JobInterruptedError"
  return { _tag: "JobEnded", status: interrupted ? "interrupted" : "failed", error: error && withoutStacks(error) }
}
