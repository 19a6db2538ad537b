/** The application's clock, Config, tracer, logger and metrics, as the core's. */
import * as Clock3 from "effect/Clock"
import * as ConfigError3 from "effect/ConfigError"
import * as ConfigProvider3 from "effect/ConfigProvider"
import * as PathPatch3 from "effect/ConfigProviderPathPatch"
import * as Effect3 from "effect/Effect"
import * as HashSet3 from "effect/HashSet"
import * as Logger3 from "effect/Logger"
import * as MetricKeyType3 from "effect/MetricKeyType"
import * as Option3 from "effect/Option"
import * as Tracer3 from "effect/Tracer"
import * as Clock from "effect4/Clock"
import * as ConfigProvider from "effect4/ConfigProvider"
import * as Context from "effect4/Context"
import * as Effect from "effect4/Effect"
import * as Metric from "effect4/Metric"
import * as References from "effect4/References"
import type { MetricMirror } from "../../layers/journal/metricMirror.js"
import { causeFromCore } from "./causes.js"
import { durationFromCore } from "./durations.js"
import { levelFromCore } from "./logLevels.js"
import { linksFromCore, spanFromCore, viewForCore } from "./spans.js"
import { forkNative, toCore } from "./toCore.js"

export const clockForCore = (clock: Clock.Clock): Clock3.Clock => ({
  [Clock3.ClockTypeId]: Clock3.ClockTypeId,
  unsafeCurrentTimeMillis: () => clock.currentTimeMillisUnsafe(),
  unsafeCurrentTimeNanos: () => clock.currentTimeNanosUnsafe(),
  currentTimeMillis: Effect3.sync(() => clock.currentTimeMillisUnsafe()),
  currentTimeNanos: Effect3.sync(() => clock.currentTimeNanosUnsafe()),
  sleep: (duration) => toCore(clock.sleep(durationFromCore(duration)))
})

/** The core reads only single values, by their names. */
export const configForCore = ConfigProvider3.fromFlat(
  ConfigProvider3.makeFlat({
    load: (path, config) =>
      Effect3.gen(function* () {
        const node = yield* toCore(ConfigProvider.ConfigProvider.use((provider) => provider.load(path))).pipe(
          Effect3.mapError(({ message }) => ConfigError3.Unsupported([...path], message))
        )
        if (node?.value === undefined) return yield* Effect3.fail(ConfigError3.MissingData([...path], "it is not set"))
        return [yield* config.parse(node.value)]
      }),
    enumerateChildren: () => Effect3.succeed(HashSet3.empty()),
    patch: PathPatch3.empty
  })
)

/** The core says when a span began, which for one of another process is not now. */
const stoppedAt = (clock: Clock.Clock, nanos: bigint): Clock.Clock =>
  Object.create(clock, { currentTimeNanosUnsafe: { value: () => nanos } })

export const tracerForCore = (context: Context.Context<never>): Tracer3.Tracer =>
  Tracer3.make({
    span: (name, parent, _context, links, startTime, kind) => {
      const place = parent._tag === "Some" ? { parent: spanFromCore(parent.value) } : { root: true }
      const then = Context.add(context, Clock.Clock, stoppedAt(Context.get(context, Clock.Clock), startTime))
      return viewForCore(
        Effect.runSyncWith(then)(Effect.makeSpan(name, { ...place, kind, links: linksFromCore(links) }))
      )
    },
    context: (run) => run()
  })

export const loggerForCore = Logger3.make(({ cause, context, logLevel, message, spans }) => {
  const level = levelFromCore(logLevel)
  if (level === "All" || level === "None") return
  const timed = [...spans].map(({ label, startTime }): [string, number] => [label, startTime])
  const log = Effect.logWithLevel(level)(...[message].flat(), causeFromCore(cause)).pipe(
    Effect.updateService(References.CurrentLogSpans, (outer) => [...timed, ...outer]),
    // The core has applied the application's level, or the one that a worker process chose.
    Effect.provideService(References.MinimumLogLevel, "All")
  )
  forkNative(context, log)
})

export const metricsForCore =
  (context: Context.Context<never>): MetricMirror =>
  ({ description, keyType, name }, labels, value) => {
    const options = {
      description: Option3.getOrUndefined(description),
      attributes: Object.fromEntries(labels.map(({ key, value }) => [key, value]))
    }
    const metric = MetricKeyType3.isHistogramKey(keyType)
      ? Metric.histogram(name, { ...options, boundaries: keyType.boundaries.values })
      : MetricKeyType3.isCounterKey(keyType)
        ? Metric.counter(name, { ...options, incremental: keyType.incremental })
        : Metric.gauge(name, options)
    metric.updateUnsafe(value, context)
  }
