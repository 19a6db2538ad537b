/** The runtime in which the core works for a fiber of Effect 4's. */
import * as Clock3 from "effect/Clock"
import * as ConfigProvider3 from "effect/ConfigProvider"
import * as Context3 from "effect/Context"
import * as DefaultServices3 from "effect/DefaultServices"
import * as FiberRef3 from "effect/FiberRef"
import * as HashSet3 from "effect/HashSet"
import * as Option3 from "effect/Option"
import * as Runtime3 from "effect/Runtime"
import * as RuntimeFlags3 from "effect/RuntimeFlags"
import * as Tracer3 from "effect/Tracer"
import * as Clock from "effect4/Clock"
import * as Context from "effect4/Context"
import type * as Fiber from "effect4/Fiber"
import * as Tracer from "effect4/Tracer"
import { currentMetricMirror } from "../../layers/journal/metricMirror.js"
import { CoreContext, NativeContext } from "./contexts.js"
import { levelToCore } from "./logLevels.js"
import { clockForCore, configForCore, loggerForCore, metricsForCore, tracerForCore } from "./services.js"
import { spanToCore } from "./spans.js"
import { tasksOf } from "./tasks.js"

const baseRuntime = Runtime3.defaultRuntime.pipe(
  // Effect 3 counts its fibers in a registry that nothing here reads.
  Runtime3.disableRuntimeFlag(RuntimeFlags3.RuntimeMetrics),
  Runtime3.setFiberRef(FiberRef3.currentLoggers, HashSet3.make(loggerForCore)),
  // Its failures are handled, though not by a fiber that it knows of.
  Runtime3.setFiberRef(FiberRef3.unhandledErrorLogLevel, Option3.none())
)

const makeRuntime = ({ cache, context }: Fiber.Fiber<unknown, unknown>): Runtime3.Runtime<never> => {
  const services = DefaultServices3.liveServices.pipe(
    Context3.add(Clock3.Clock, clockForCore(Context.get(context, Clock.Clock))),
    Context3.add(ConfigProvider3.ConfigProvider, configForCore)
  )
  // From a default tracer the core knows that worker processes need not send their spans.
  const traces = cache.tracerEnabled && Context.get(context, Tracer.Tracer) !== Tracer.nativeTracer
  const core = Context3.add(Context.get(context, CoreContext), NativeContext, context)
  return baseRuntime.pipe(
    Runtime3.updateContext(() => (cache.span ? Context3.add(core, Tracer3.ParentSpan, spanToCore(cache.span)) : core)),
    Runtime3.setFiberRef(
      DefaultServices3.currentServices,
      traces ? Context3.add(services, Tracer3.Tracer, tracerForCore(context)) : services
    ),
    Runtime3.setFiberRef(FiberRef3.currentScheduler, tasksOf(context).core),
    Runtime3.setFiberRef(FiberRef3.currentMinimumLogLevel, levelToCore(cache.minimumLogLevel)),
    Runtime3.setFiberRef(currentMetricMirror, metricsForCore(context))
  )
}

/** A loop of rounds keeps its context, and so its runtime. */
const runtimes = new WeakMap<Context.Context<never>, Runtime3.Runtime<never>>()

/** It has whatever an effect needs whose type has crossed, but nothing records that. */
export const runtimeOf = (fiber: Fiber.Fiber<unknown, unknown>): Runtime3.Runtime<unknown> => {
  const runtime = runtimes.get(fiber.context) ?? makeRuntime(fiber)
  runtimes.set(fiber.context, runtime)
  return runtime as Runtime3.Runtime<unknown>
}
