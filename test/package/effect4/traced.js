import { Effect, Logger, Option, References, Tracer } from "effect"
import { launch, runWorker } from "effect-regroup/v4"

function loadShard() {
  throw new RangeError("no such shard")
}

const worker = Effect.logDebug("step", { loss: 0.5 }).pipe(
  Effect.andThen(Effect.logTrace("below the application's level")),
  Effect.annotateLogs({ epoch: 2 }),
  Effect.withLogSpan("timed"),
  Effect.delay(50),
  Effect.withSpan("step", { attributes: { size: 3 } }),
  Effect.map(() => loadShard())
)

const pathOf = (span) => (span === undefined ? [] : [...pathOf(Option.getOrUndefined(span.parent)), span.name])

const application = Effect.gen(function* () {
  const [logs, spans] = [[], []]
  const logger = Logger.make(({ fiber, logLevel, message }) => {
    const annotations = fiber.getRef(References.CurrentLogAnnotations)
    const logSpans = fiber.getRef(References.CurrentLogSpans).map(([label]) => label)
    logs.push({ level: logLevel, message, annotations, span: fiber.cache.span.name, logSpans })
  })
  const tracer = Tracer.make({ span: (options) => spans[spans.push(new Tracer.NativeSpan(options)) - 1] })
  const { traceback } = yield* Effect.flip(launch(import.meta.url)).pipe(
    Effect.withSpan("app"),
    Effect.annotateLogs({ user: "ada" }),
    Effect.withTracer(tracer),
    Effect.provide(Logger.layer([logger, Logger.tracerLogger])),
    Effect.provideService(References.MinimumLogLevel, "Debug")
  )
  const describe = (span) => ({
    path: pathOf(span).join(" "),
    attributes: Object.fromEntries(span.attributes),
    events: span.events.length,
    lasted: span.status.endTime - span.status.startTime > 40_000_000n
  })
  console.log(
    JSON.stringify({ logs, traceback, spans: Object.fromEntries(spans.map((span) => [span.name, describe(span)])) })
  )
})

if (process.env.RANK === undefined) await Effect.runPromise(application)
else runWorker(worker)
