/** Runs Effect 4's effects inside the core. */
import * as Cause3 from "effect/Cause"
import * as Context3 from "effect/Context"
import * as Effect3 from "effect/Effect"
import * as FiberRef3 from "effect/FiberRef"
import * as FiberRefs3 from "effect/FiberRefs"
import * as HashMap3 from "effect/HashMap"
import type * as Scope3 from "effect/Scope"
import * as Tracer3 from "effect/Tracer"
import * as Context from "effect4/Context"
import * as Effect from "effect4/Effect"
import type * as Fiber from "effect4/Fiber"
import * as Scheduler from "effect4/Scheduler"
import * as Scope from "effect4/Scope"
import * as Tracer from "effect4/Tracer"
import { causeToCore, exitFromCore, exitToCore } from "./causes.js"
import { CoreContext, NativeContext } from "./contexts.js"
import type { ToCore } from "./nativeErrors.js"
import { showingPlace } from "./place.js"
import { spanFromCore } from "./spans.js"
import { tasksOf } from "./tasks.js"

/** Starts an effect where a fiber of the core is: with its span and its log annotations, and the application's services. */
export const forkNative = <A, E>(
  refs: FiberRefs3.FiberRefs,
  effect: Effect.Effect<A, E, unknown>
): Fiber.Fiber<A, E> => {
  const core = FiberRefs3.getOrDefault(refs, FiberRef3.currentContext)
  const given = Context3.get(core, NativeContext)
  const span = Context3.getOption(core, Tracer3.ParentSpan)
  const annotations = FiberRefs3.getOrDefault(refs, FiberRef3.currentLogAnnotations)
  const context = given.pipe(Context.add(CoreContext, core), Context.add(Scheduler.Scheduler, tasksOf(given).native))
  const placed = span._tag === "Some" ? Context.add(context, Tracer.ParentSpan, spanFromCore(span.value)) : context
  // It has whatever an effect needs whose type has crossed, but nothing records that.
  const run = Effect.runForkWith(placed as Context.Context<unknown>)
  return run(HashMap3.isEmpty(annotations) ? effect : Effect.annotateLogs(effect, Object.fromEntries(annotations)))
}

const join = <A>(fiber: Fiber.Fiber<A, unknown>) =>
  Effect3.async<A, unknown>((resume) => void fiber.addObserver((exit) => resume(exitToCore(exit))))

/** Waits for the finalizers, and passes on what went wrong in them. */
const interrupt = (fiber: Fiber.Fiber<unknown, unknown>) =>
  Effect3.async<void>((resume) => {
    fiber.addObserver((exit) => {
      const cause = exit._tag === "Success" ? Cause3.empty : Cause3.stripFailures(causeToCore(exit.cause))
      resume(Cause3.isDie(cause) ? Effect3.failCause(cause) : Effect3.void)
    })
    fiber.interruptUnsafe()
  })

/** What the effect needs stays in its type, and is found in the context that travels with the core's. */
export function toCore<A, E, R>(effect: Effect.Effect<A, E, R>): Effect3.Effect<A, ToCore<E>, R>
export function toCore<A>(effect: Effect.Effect<A, unknown, unknown>): unknown {
  return Effect3.uninterruptibleMask((restore) =>
    Effect3.withFiberRuntime<A, unknown>((caller) => {
      const fiber = forkNative(caller.getFiberRefs(), effect)
      const exit = fiber.pollUnsafe()
      if (exit !== undefined) return exitToCore(exit)
      const wait = Effect3.onInterrupt(restore(join(fiber)), () => interrupt(fiber))
      return showingPlace(wait, fiber)
    })
  )
}

/** The same, with a `Scope` that closes when the core's does. */
export const scopedToCore = <A, E, R>(
  effect: Effect.Effect<A, E, R>
): Effect3.Effect<A, ToCore<E>, Exclude<R, Scope.Scope> | Scope3.Scope> =>
  Effect3.acquireRelease(
    Effect3.sync(() => Scope.makeUnsafe()),
    (scope, exit) => toCore(Scope.close(scope, exitFromCore(exit)))
  ).pipe(Effect3.flatMap((scope) => toCore(Scope.provide(effect, scope))))
