/** The application's end of what its worker processes log and trace. */
import * as Cause from "effect/Cause"
import * as Context from "effect/Context"
import * as DefaultServices from "effect/DefaultServices"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberId from "effect/FiberId"
import * as FiberRef from "effect/FiberRef"
import * as HashMap from "effect/HashMap"
import * as HashSet from "effect/HashSet"
import * as List from "effect/List"
import * as Logger from "effect/Logger"
import * as LogLevel from "effect/LogLevel"
import * as Option from "effect/Option"
import * as Runtime from "effect/Runtime"
import * as Tracer from "effect/Tracer"
import type { WorkerMessage } from "../../../services/Protocol.js"
import {
  type Failure,
  identityOf,
  rankSpan,
  type SpanIdentity,
  type Telemetry,
  type TelemetryMessage
} from "../../../services/protocol/telemetry.js"
import { plainFields } from "../../worker/telemetry.js"

/** Further spans of a rank are not traced while it has this many open. */
const maxOpenSpans = 100_000

const interrupted = Cause.interrupt(FiberId.none)

const causeOf = (failure: Failure): Cause.Cause<Error> =>
  failure.length === 0
    ? interrupted
    : failure
        .map((fields): Cause.Cause<Error> => Cause.fail(Object.assign(new Error(), fields)))
        .reduce((all, next) => Cause.sequential(all, next))

export const isTelemetry = (message: WorkerMessage): message is TelemetryMessage =>
  message._tag === "Log" || message._tag === "SpanStarted" || message._tag === "SpanEnded"

interface RankTrace {
  readonly root: Tracer.Span
  /** By the worker's own ids: only the application's tracer can give a span the id under which it is exported. */
  readonly open: Map<string, Tracer.Span>
  /** The latest spans that have ended, since a forked fiber's spans may begin after their parent's end. */
  readonly ended: Map<string, Tracer.Span>
  failure?: Cause.Cause<unknown>
}

/** For one attempt. Spans that are still open end with the scope. */
export const makeTelemetry = Effect.fnUntraced(function* (attempt: number) {
  const [clock, tracer, runtime] = yield* Effect.all([Effect.clock, Effect.tracer, Effect.runtime()])
  const loggers = yield* FiberRef.get(FiberRef.currentLoggers)
  const level = (yield* FiberRef.get(FiberRef.currentMinimumLogLevel))._tag
  const annotations = plainFields(yield* Effect.logAnnotations)
  const logs =
    HashSet.some(loggers, (logger) => logger !== Logger.defaultLogger && logger !== Logger.tracerLogger) ||
    !HashSet.has(loggers, Logger.defaultLogger)
  const spans =
    tracer !== Context.get(DefaultServices.liveServices, Tracer.Tracer) &&
    (yield* FiberRef.get(FiberRef.currentTracerEnabled))
  const ranks = new Map<number, RankTrace>()

  const end = (rank: number) => {
    const trace = ranks.get(rank)
    if (trace === undefined) return
    ranks.delete(rank)
    const now = clock.unsafeCurrentTimeNanos()
    for (const span of [...trace.open.values()].reverse()) span.end(now, Exit.failCause(interrupted))
    trace.root.end(now, trace.failure === undefined ? Exit.void : Exit.failCause(trace.failure))
  }
  yield* Effect.addFinalizer(() => Effect.sync(() => [...ranks.keys()].forEach(end)))

  const begin = (rank: number) => {
    end(rank)
    const options = { attributes: { rank, attempt }, captureStackTrace: false }
    const root = Runtime.runSync(runtime, Effect.makeSpan(rankSpan, options))
    ranks.set(rank, { root, open: new Map(), ended: new Map() })
  }

  const spanOf = ({ ended, open, root }: RankTrace, identity: SpanIdentity): Tracer.AnySpan =>
    identity.spanId === root.spanId
      ? root
      : (open.get(identity.spanId) ?? ended.get(identity.spanId) ?? Tracer.externalSpan(identity))

  const mirror = (trace: RankTrace, message: TelemetryMessage) => {
    const { ended, open } = trace
    switch (message._tag) {
      case "SpanStarted": {
        const parent = Option.fromNullable(message.parent && spanOf(trace, message.parent))
        if (open.size < maxOpenSpans)
          open.set(message.id, tracer.span(message.name, parent, Context.empty(), [], message.at, message.kind))
        return Effect.void
      }
      case "SpanEnded": {
        const span = message.id === trace.root.spanId ? trace.root : open.get(message.id)
        if (span === undefined) return Effect.void
        for (const [key, value] of Object.entries(message.attributes)) span.attribute(key, value)
        for (const { at, attributes, name } of message.events) span.event(name, at, attributes)
        span.addLinks(message.links.map((link) => ({ _tag: "SpanLink", ...link, span: spanOf(trace, link.span) })))
        // The rank's own span lasts until its process has ended.
        if (!open.delete(message.id)) return Effect.void
        ended.set(message.id, span)
        for (const oldest of ended.size > 1024 ? ended.keys() : []) if (ended.delete(oldest)) break
        span.end(message.at, message.failure === undefined ? Exit.void : Exit.failCause(causeOf(message.failure)))
        return Effect.void
      }
      case "Log":
        return Effect.logWithLevel(
          LogLevel.fromLiteral(message.level),
          ...message.parts,
          ...(message.failure ? [causeOf(message.failure)] : [])
        ).pipe(
          Effect.provideService(Tracer.ParentSpan, message.span ? spanOf(trace, message.span) : trace.root),
          Effect.locally(FiberRef.currentLogAnnotations, HashMap.fromIterable(Object.entries(message.annotations))),
          Effect.locallyWith(FiberRef.currentLogSpan, List.prependAll(List.fromIterable(message.logSpans))),
          // The worker has chosen what to log, and has put it on its spans.
          Logger.withMinimumLogLevel(LogLevel.All),
          Effect.locally(FiberRef.currentLoggers, HashSet.remove(loggers, Logger.tracerLogger))
        )
    }
  }

  return {
    /** What the rank's `Welcome` should say, if it is an Effect worker. */
    welcome: (rank: number): Telemetry | undefined => {
      const root = ranks.get(rank)?.root
      return root && { parent: identityOf(root), level, annotations, logs, spans: spans && root.sampled }
    },
    hear: (rank: number, message: WorkerMessage): void => {
      if (message._tag === "Hello" && message.client === "effect") begin(rank)
      const trace = ranks.get(rank)
      if (trace === undefined) return
      if (message._tag === "Fail") trace.failure ??= Cause.fail(message.error)
      // On a fiber, so that a logger or tracer that throws cannot break the connection.
      else if (isTelemetry(message))
        Runtime.runFork(
          runtime,
          Effect.suspend(() => mirror(trace, message))
        )
    },
    end
  }
})

/** The application's current span in W3C's form, which OpenTelemetry's libraries read from `TRACEPARENT`. */
export const traceParent: Effect.Effect<string | undefined> = Effect.map(
  Effect.option(Effect.currentParentSpan),
  (found) => {
    const header = Option.map(found, (span) => `00-${span.traceId}-${span.spanId}-0${Number(span.sampled)}`)
    return Option.getOrUndefined(Option.filter(header, (text) => /^00-[\da-f]{32}-[\da-f]{16}-/.test(text)))
  }
)
