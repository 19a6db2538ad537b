/** Runs the core's effects inside Effect 4. */
import * as Cause3 from "effect/Cause"
import type * as Effect3 from "effect/Effect"
import type * as Fiber3 from "effect/Fiber"
import * as FiberId3 from "effect/FiberId"
import * as Runtime3 from "effect/Runtime"
import * as Scope3 from "effect/Scope"
import * as Effect from "effect4/Effect"
import type * as Scope from "effect4/Scope"
import { onBehalfOf } from "../../layers/worker/branches.js"
import { callerOf } from "./callers.js"
import { causeFromCore, exitFromCore, exitToCore } from "./causes.js"
import type { FromCore } from "./nativeErrors.js"
import { awaited } from "./place.js"
import { runtimeOf } from "./runtime.js"
import { tasksOf } from "./tasks.js"

/** Waits for the finalizers, and passes on what went wrong in them. */
const interrupt = (fiber: Fiber3.RuntimeFiber<unknown, unknown>) =>
  Effect.callback<void>((resume) => {
    fiber.addObserver((exit) => {
      const cause = exit._tag === "Success" ? Cause3.empty : Cause3.stripFailures(exit.cause)
      resume(Cause3.isDie(cause) ? Effect.orDie(Effect.failCause(causeFromCore(cause))) : Effect.void)
    })
    fiber.unsafeInterruptAsFork(FiberId3.none)
  })

interface Options {
  /** Takes the core as far as it can go before anything else runs, so that a job is ahead of `TestClock.adjust`. */
  readonly hurry?: boolean
  /** The effect is a call of a group, whose place in the order depends on the fiber that runs it. */
  readonly collective?: boolean
}

/** What the effect needs stays in its type, and is found in the context that travels with Effect 4's. */
export function fromCore<A, E, R>(effect: Effect3.Effect<A, E, R>, options?: Options): Effect.Effect<A, FromCore<E>, R>
export function fromCore<A>(effect: Effect3.Effect<A, unknown, unknown>, options?: Options): unknown {
  return Effect.withFiber((caller) =>
    Effect.callback<A, unknown>((resume) => {
      const fork = () => Runtime3.runFork(runtimeOf(caller), effect)
      const fiber = options?.collective ? onBehalfOf(callerOf(caller), fork) : fork()
      awaited.set(caller, fiber)
      fiber.addObserver((exit) =>
        resume(exit._tag === "Success" ? exitFromCore(exit) : Effect.suspend(() => exitFromCore(exit)))
      )
      if (options?.hurry) tasksOf(caller.context).hurry()
      return interrupt(fiber)
    })
  )
}

/** The same, with a `Scope` that closes when Effect 4's does. */
export const scopedFromCore = <A, E, R>(
  effect: Effect3.Effect<A, E, R>,
  options?: Options
): Effect.Effect<A, FromCore<E>, Exclude<R, Scope3.Scope> | Scope.Scope> =>
  Effect.acquireRelease(fromCore(Scope3.make()), (scope, exit) => fromCore(Scope3.close(scope, exitToCore(exit)))).pipe(
    Effect.flatMap((scope) => fromCore(Scope3.extend(effect, scope), options))
  )
