import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Scope from "effect/Scope"
import { WorkerHealthCheckFailedError } from "../../errors/worker.js"
import type { Monitor } from "../../services/Monitor.js"
import type { Metrics } from "../../services/protocol/lifecycle.js"
import type { WorkerLink } from "../../services/WorkerLink.js"
import { summarize, toJobError } from "./failure.js"

/** A snapshot carries the latest value of this many of the names that its first rank reports. */
const maxSnapshotMetrics = 64

export interface Pulse {
  /** How often the supervisor wants a sign of life; null if it wants none. */
  readonly heartbeat: Duration.Duration | null
  /** How often health checks run. */
  readonly monitorInterval: Duration.Duration
}

/** The worker's end of `Monitor`. It has no timer until a heartbeat or a health check needs one. */
export const makeMonitor = (
  link: WorkerLink["Type"],
  { heartbeat, monitorInterval }: Pulse
): Effect.Effect<Monitor["Type"] & { readonly reported: () => Metrics }, never, Scope.Scope> =>
  Effect.gen(function* () {
    const scope = yield* Effect.scope
    const checks = new Set<Effect.Effect<void>>()
    const answered = yield* Effect.makeLatch(true)
    const latest = new Map<string, number>()
    let sections = 0
    let checking = false

    const every = (interval: Duration.Duration, action: Effect.Effect<void>) =>
      Effect.delay(action, interval).pipe(Effect.forever, Effect.interruptible, Effect.forkIn(scope))

    const runChecks = Effect.suspend(() => Effect.all([...checks], { concurrency: "unbounded", discard: true }))
    const startChecks = Effect.suspend(() => {
      if (checking) return Effect.void
      checking = true
      return every(monitorInterval, Effect.zipRight(answered.close, Effect.ensuring(runChecks, answered.open)))
    })
    if (heartbeat !== null) yield* every(heartbeat, answered.whenOpen(link.send({ _tag: "Alive" })))

    const report: Monitor["Type"]["report"] = (metrics, options) =>
      Effect.suspend(() => {
        for (const [name, value] of Object.entries(metrics))
          if (latest.size < maxSnapshotMetrics || latest.has(name)) latest.set(name, value)
        return link.send({ _tag: "Report", step: options?.step, metrics })
      })

    return {
      reported: () => Object.fromEntries(latest),
      signal: (error, options) =>
        // As a defect, so that the value is not taken for one of the worker's own error type.
        link.send({ _tag: "Fail", error: toJobError(link, Cause.die(error)), retry: options?.retry ?? true }),
      ready: link.send({ _tag: "Ready" }),
      progress: report({}),
      report,
      section: (name, options) => (self) => {
        const limit = Duration.decode(options?.timeout ?? Duration.infinity)
        const timeout = Duration.isFinite(limit) ? limit : null
        const enter = Effect.tap(
          Effect.sync(() => ++sections),
          (id) => link.send({ _tag: "EnterSection", id, name, timeout })
        )
        return Effect.acquireUseRelease(
          enter,
          () => Effect.withSpan(self, name, { captureStackTrace: false }),
          (id) => link.send({ _tag: "LeaveSection", id })
        )
      },
      healthCheck: <E, R>(name: string, check: Effect.Effect<unknown, E, R>) =>
        Effect.gen(function* () {
          const context = yield* Effect.context<R>()
          const run: Effect.Effect<void> = Effect.flatMap(Effect.exit(Effect.provide(check, context)), (exit) => {
            // A check that was withdrawn while it ran may have failed for that very reason.
            if ((Exit.isSuccess(exit) && exit.value !== false) || !checks.delete(run)) return Effect.void
            const failure = Exit.isSuccess(exit) ? "it answered false" : summarize(Cause.squash(exit.cause))
            const error = new WorkerHealthCheckFailedError({
              ranks: [link.rank],
              host: link.host,
              check: name,
              failure
            })
            return link.send({ _tag: "Fail", error, retry: true })
          })
          yield* Effect.acquireRelease(
            Effect.sync(() => checks.add(run)),
            () => Effect.sync(() => checks.delete(run))
          )
          yield* startChecks
        })
    }
  })
