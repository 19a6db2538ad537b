/** The application's clock, Config, tracer and logger, as the core's default services. */
import * as Clock3 from "effect/Clock"
import * as ConfigError3 from "effect/ConfigError"
import * as ConfigProvider3 from "effect/ConfigProvider"
import * as PathPatch3 from "effect/ConfigProviderPathPatch"
import * as Effect3 from "effect/Effect"
import * as HashSet3 from "effect/HashSet"
import * as Logger3 from "effect/Logger"
import * as Tracer3 from "effect/Tracer"
import type * as Clock from "effect4/Clock"
import * as ConfigProvider from "effect4/ConfigProvider"
import type * as Context from "effect4/Context"
import * as Effect from "effect4/Effect"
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

export const tracerForCore = (context: Context.Context<never>): Tracer3.Tracer =>
  Tracer3.make({
    span: (name, parent, _context, links, _startTime, kind) => {
      const place = parent._tag === "Some" ? { parent: spanFromCore(parent.value) } : { root: true }
      const span = Effect.runSyncWith(context)(Effect.makeSpan(name, { ...place, kind, links: linksFromCore(links) }))
      return viewForCore(() => span)
    },
    context: (run) => run()
  })

export const loggerForCore = Logger3.make(({ cause, context, logLevel, message }) => {
  const level = levelFromCore(logLevel)
  if (level === "All" || level === "None") return
  forkNative(context, Effect.logWithLevel(level)(...[message].flat(), causeFromCore(cause)))
})
