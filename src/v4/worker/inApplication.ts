/** In a worker process, the core has the line to the application's logger and tracer. Effect 4's are led into it. */
import * as Context3 from "effect/Context"
import * as DefaultServices3 from "effect/DefaultServices"
import * as Effect3 from "effect/Effect"
import * as FiberId3 from "effect/FiberId"
import * as FiberRef3 from "effect/FiberRef"
import * as FiberRefs3 from "effect/FiberRefs"
import * as HashMap3 from "effect/HashMap"
import * as HashSet3 from "effect/HashSet"
import * as List3 from "effect/List"
import * as Logger3 from "effect/Logger"
import * as LogSpan3 from "effect/LogSpan"
import * as Option3 from "effect/Option"
import * as Tracer3 from "effect/Tracer"
import * as Context from "effect4/Context"
import * as Logger from "effect4/Logger"
import * as References from "effect4/References"
import * as Tracer from "effect4/Tracer"
import { causeToCore } from "../bridge/causes.js"
import { NativeContext } from "../bridge/contexts.js"
import { levelFromCore, levelToCore } from "../bridge/logLevels.js"
import { linksToCore, spanToCore, viewOfCore } from "../bridge/spans.js"

const loggerFromCore = (core: Logger3.Logger<unknown, unknown>) =>
  Logger.make<unknown, void>(({ cause, date, fiber, logLevel, message }) => {
    const { span } = fiber.cache
    const place = span === undefined ? Context3.empty() : Context3.make(Tracer3.ParentSpan, spanToCore(span))
    const fiberId = FiberId3.runtime(fiber.id, 0)
    core.log({
      date,
      message,
      fiberId,
      logLevel: levelToCore(logLevel),
      cause: causeToCore(cause),
      context: FiberRefs3.updateAs(FiberRefs3.empty(), { fiberId, fiberRef: FiberRef3.currentContext, value: place }),
      spans: List3.fromIterable(fiber.getRef(References.CurrentLogSpans).map((each) => LogSpan3.make(...each))),
      annotations: HashMap3.fromIterable(Object.entries(fiber.getRef(References.CurrentLogAnnotations)))
    })
  })

const tracerFromCore = (core: Tracer3.Tracer) =>
  Tracer.make({
    span: ({ kind, links, name, parent, startTime }) => {
      const above = parent._tag === "Some" ? Option3.some(spanToCore(parent.value)) : Option3.none()
      return viewOfCore(core.span(name, above, Context3.empty(), linksToCore(links), startTime, kind))
    }
  })

export const inApplication = <A, E, R>(worker: Effect3.Effect<A, E, R>): Effect3.Effect<A, E, R> =>
  Effect3.gen(function* () {
    const [loggers, tracer] = [yield* FiberRef3.get(FiberRef3.currentLoggers), yield* Effect3.tracer]
    const level = levelFromCore(yield* FiberRef3.get(FiberRef3.currentMinimumLogLevel))
    let context = Context.make(References.MinimumLogLevel, level)
    if (!HashSet3.has(loggers, Logger3.defaultLogger)) {
      // The application's own loggers put the messages on its spans.
      const lines = [...loggers].filter((logger) => logger !== Logger3.tracerLogger)
      context = Context.add(context, Logger.CurrentLoggers, new Set(lines.map(loggerFromCore)))
    }
    if (tracer !== Context3.get(DefaultServices3.liveServices, Tracer3.Tracer)) {
      context = Context.add(context, Tracer.Tracer, tracerFromCore(tracer))
    }
    return yield* Effect3.provideService(worker, NativeContext, context)
  })
