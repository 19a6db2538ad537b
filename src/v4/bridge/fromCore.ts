/** Runs the core's effects inside Effect 4. */
import * as Cause3 from "effect/Cause"
import * as Clock3 from "effect/Clock"
import * as ConfigProvider3 from "effect/ConfigProvider"
import * as Context3 from "effect/Context"
import * as DefaultServices3 from "effect/DefaultServices"
import * as Effect3 from "effect/Effect"
import type * as Fiber3 from "effect/Fiber"
import * as FiberId3 from "effect/FiberId"
import * as FiberRef3 from "effect/FiberRef"
import * as HashSet3 from "effect/HashSet"
import * as Runtime3 from "effect/Runtime"
import * as RuntimeFlags3 from "effect/RuntimeFlags"
import * as Scope3 from "effect/Scope"
import * as Tracer3 from "effect/Tracer"
import * as Clock from "effect4/Clock"
import * as Context from "effect4/Context"
import * as Effect from "effect4/Effect"
import type * as Fiber from "effect4/Fiber"
import type * as Scope from "effect4/Scope"
import * as Tracer from "effect4/Tracer"
import { causeFromCore, exitFromCore, exitToCore } from "./causes.js"
import { CoreContext, NativeContext } from "./contexts.js"
import { levelToCore } from "./logLevels.js"
import type { FromCore } from "./nativeErrors.js"
import { clockForCore, configForCore, loggerForCore, tracerForCore } from "./services.js"
import { spanToCore } from "./spans.js"
import { tasksOf } from "./tasks.js"
import { awaited } from "./toCore.js"

/** Effect 3 counts its fibers in a registry that nothing here reads. */
const baseRuntime = Runtime3.disableRuntimeFlag(Runtime3.defaultRuntime, RuntimeFlags3.RuntimeMetrics).pipe(
  Runtime3.setFiberRef(FiberRef3.currentLoggers, HashSet3.make(loggerForCore))
)

const makeRuntime = ({ cache, context }: Fiber.Fiber<unknown, unknown>): Runtime3.Runtime<never> => {
  const services = DefaultServices3.liveServices.pipe(
    Context3.add(Clock3.Clock, clockForCore(Context.get(context, Clock.Clock))),
    Context3.add(ConfigProvider3.ConfigProvider, configForCore),
    Context3.add(Tracer3.Tracer, tracerForCore(context))
  )
  const span = Context.getOrUndefined(context, Tracer.ParentSpan)
  const core = Context3.add(Context.get(context, CoreContext), NativeContext, context)
  return baseRuntime.pipe(
    Runtime3.updateContext(() => (span === undefined ? core : Context3.add(core, Tracer3.ParentSpan, spanToCore(span)))),
    Runtime3.setFiberRef(DefaultServices3.currentServices, services),
    Runtime3.setFiberRef(FiberRef3.currentScheduler, tasksOf(context).core),
    Runtime3.setFiberRef(FiberRef3.currentMinimumLogLevel, levelToCore(cache.minimumLogLevel))
  )
}

/** A loop of rounds keeps its context, and so its runtime. */
const runtimes = new WeakMap<Context.Context<never>, Runtime3.Runtime<never>>()

const runtimeOf = (fiber: Fiber.Fiber<unknown, unknown>) => {
  const known = runtimes.get(fiber.context)
  if (known !== undefined) return known
  const runtime = makeRuntime(fiber)
  runtimes.set(fiber.context, runtime)
  return runtime
}

/** Waits for the finalizers, and passes on what went wrong in them. */
const interrupt = (fiber: Fiber3.RuntimeFiber<unknown, unknown>) =>
  Effect.callback<void, unknown>((resume) => {
    fiber.addObserver((exit) => {
      const died = exit._tag === "Failure" && Cause3.isDie(exit.cause)
      resume(died ? Effect.failCause(causeFromCore(Cause3.stripFailures(exit.cause))) : Effect.void)
    })
    fiber.unsafeInterruptAsFork(FiberId3.none)
  })

interface Options {
  /** Takes the core as far as it can go before anything else runs, so that a job is ahead of `TestClock.adjust`. */
  readonly hurry?: boolean
}

/** What the effect needs stays in its type, and is found in the context that travels with Effect 4's. */
export function fromCore<A, E, R>(effect: Effect3.Effect<A, E, R>, options?: Options): Effect.Effect<A, FromCore<E>, R>
export function fromCore<A>(effect: Effect3.Effect<A, unknown>, options?: Options): Effect.Effect<A, unknown> {
  return Effect.withFiber((caller) =>
    Effect.callback<A, unknown>((resume) => {
      const fiber = Runtime3.runFork(runtimeOf(caller), effect)
      awaited.set(caller, fiber)
      fiber.addObserver((exit) => resume(exitFromCore(exit)))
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
