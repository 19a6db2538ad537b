import * as Cause from "effect/Cause"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type * as Scope from "effect/Scope"
import { WorkerHealthCheckFailedError } from "../../errors/worker.js"
import type { Monitor } from "../../services/Monitor.js"
import type { WorkerLink } from "../../services/WorkerLink.js"
import { summarize, toJobError } from "../worker/failure.js"

export interface Pulse {
  /** How often the supervisor wants a sign of life; null if it wants none. */
  readonly heartbeat: Duration.Duration | null
  /** How often health checks run where there is no heartbeat to run them with. */
  readonly monitorInterval: Duration.Duration
}

/** The worker's end of `Monitor`. It has no timer until a heartbeat or a health check needs one. */
export const makeMonitor = (
  link: WorkerLink["Type"],
  { heartbeat, monitorInterval }: Pulse
): Effect.Effect<Monitor["Type"], never, Scope.Scope> =>
  Effect.gen(function* () {
    const scope = yield* Effect.scope
    const checks = new Set<Effect.Effect<void>>()
    let sections = 0
    let pulsing = false

    const startPulse = Effect.suspend(() => {
      if (pulsing) return Effect.void
      pulsing = true
      return Effect.sleep(heartbeat ?? monitorInterval).pipe(
        Effect.zipRight(Effect.suspend(() => Effect.all([...checks], { concurrency: "unbounded", discard: true }))),
        Effect.zipRight(heartbeat === null ? Effect.void : link.send({ _tag: "Alive" })),
        Effect.forever,
        Effect.interruptible,
        Effect.forkIn(scope)
      )
    })
    if (heartbeat !== null) yield* startPulse

    const report: Monitor["Type"]["report"] = (metrics, options) =>
      link.send({ _tag: "Report", step: options?.step, metrics })

    return {
      signal: (error, options) =>
        // As a defect, so that the value is not taken for one of the worker's own error type.
        Effect.flatMap(Effect.sandbox(Effect.die(error)).pipe(Effect.flip), (cause) =>
          link.send({ _tag: "Fail", error: toJobError(link, cause), retry: options?.retry ?? true })
        ),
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
          yield* startPulse
        })
    }
  })
