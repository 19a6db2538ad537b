/** The worker's end of its application's trace and logger. */
import * as Cause from "effect/Cause"
import * as Clock from "effect/Clock"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as FiberRef from "effect/FiberRef"
import * as FiberRefs from "effect/FiberRefs"
import * as HashSet from "effect/HashSet"
import * as Logger from "effect/Logger"
import * as LogLevel from "effect/LogLevel"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import * as Tracer from "effect/Tracer"
import { AnyValue } from "../../errors/fields.js"
import {
  type Failure,
  identityOf,
  rankSpan,
  type Telemetry,
  type TelemetryMessage
} from "../../services/protocol/telemetry.js"
import { survivesJson } from "./payload.js"
import type { SocketLink } from "./socket.js"

const limits = { characters: 64 * 1024, entries: 128, unsentBytes: 16 * 1024 * 1024 }

const toJson = Schema.encodeSync(AnyValue)

const cut = (text: string) => (text.length > limits.characters ? `${text.slice(0, limits.characters)}…` : text)

/** A value's JSON form, or the start of its text if that is too long or too deep. */
const plain = (value: unknown): unknown => {
  if (typeof value === "string") return cut(value)
  if (typeof value === "number" && !Number.isFinite(value)) return String(value)
  const json = toJson(value)
  const text = JSON.stringify(json)
  return text.length <= limits.characters && survivesJson(json) ? json : cut(text)
}

export const plainFields = (fields: Iterable<readonly [string, unknown]>): Record<string, unknown> =>
  Object.fromEntries([...fields].slice(0, limits.entries).map(([key, value]) => [cut(key), plain(value)]))

const failureOf = (cause: Cause.Cause<unknown>): Failure | undefined =>
  Cause.isEmpty(cause)
    ? undefined
    : Cause.prettyErrors(cause)
        .slice(0, limits.entries)
        .map(({ message, name, stack = "" }) => ({
          name: cut(`${name}`),
          message: cut(`${message}`),
          stack: cut(stack)
        }))

type Send = (message: TelemetryMessage) => void

const makeLogger = (send: Send) =>
  Logger.make(({ annotations, cause, context, logLevel, message, spans }) => {
    const span = Context.getOption(FiberRefs.getOrDefault(context, FiberRef.currentContext), Tracer.ParentSpan)
    send({
      _tag: "Log",
      level: logLevel._tag,
      parts: (Array.isArray(message) ? message : [message]).slice(0, limits.entries).map(plain),
      annotations: plainFields(annotations),
      logSpans: [...spans].map(({ label, startTime }) => ({ label, startTime })),
      failure: failureOf(cause),
      span: Option.getOrUndefined(Option.map(span, identityOf))
    })
  })

/** Has the span send what it has gathered, when it ends. */
const sendAtEnd = (span: Tracer.Span, send: Send): Tracer.Span => {
  const events: Array<{ name: string; at: bigint; attributes: Record<string, unknown> }> = []
  const end = span.end.bind(span)
  span.event = (name, at, attributes = {}) => {
    if (events.length < limits.entries)
      events.push({ name: cut(name), at, attributes: plainFields(Object.entries(attributes)) })
  }
  span.end = (at, exit) => {
    end(at, exit)
    const links = span.links.slice(0, limits.entries).map((link) => ({
      span: identityOf(link.span),
      attributes: plainFields(Object.entries(link.attributes))
    }))
    const failure = Exit.isFailure(exit) ? failureOf(exit.cause) : undefined
    send({ _tag: "SpanEnded", id: span.spanId, attributes: plainFields(span.attributes), events, links, failure, at })
  }
  return span
}

const makeTracer = (local: Tracer.Tracer, send: Send, isBehind: () => boolean): Tracer.Tracer =>
  Tracer.make({
    context: (run, fiber) => local.context(run, fiber),
    span: (...args) => {
      const span = local.span(...args)
      if (isBehind()) return span
      const [name, , , , at, kind] = args
      const parent = Option.getOrUndefined(Option.map(span.parent, identityOf))
      send({ _tag: "SpanStarted", id: span.spanId, name: cut(name), kind, parent, at })
      return sendAtEnd(span, send)
    }
  })

/** Runs a worker under its rank's span, with its logs and spans sent where the application wants them. */
export const joinApplication =
  (link: SocketLink, { annotations, level, logs, parent, spans }: Telemetry) =>
  <A, E, R>(worker: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
    Effect.tracerWith((local) => {
      const isBehind = () => link.unsent() > limits.unsentBytes
      let dropped = 0
      const tellDropped = () => {
        const parts = [`${dropped} log messages were dropped, as they came faster than the application took them`]
        if (dropped > 0) link.unsafeSend({ _tag: "Log", level: "Warning", parts, annotations: {}, logSpans: [] })
        dropped = 0
      }
      const logger = makeLogger((message) => {
        if (isBehind()) return void dropped++
        tellDropped()
        link.unsafeSend(message)
      })
      // It stands for the application's span of this rank, and so takes that one's identity.
      const root = Object.assign(local.span(rankSpan, Option.none(), Context.empty(), [], 0n, "internal"), parent)
      if (spans) sendAtEnd(root, link.unsafeSend)
      return worker.pipe(
        Effect.ensuring(Effect.sync(tellDropped)),
        Effect.ensuring(Effect.map(Clock.currentTimeNanos, (now) => root.end(now, Exit.void))),
        Effect.withParentSpan(root),
        Effect.withTracer(spans ? makeTracer(local, link.unsafeSend, isBehind) : local),
        Effect.locallyWith(FiberRef.currentLoggers, (loggers) =>
          logs ? HashSet.add(HashSet.remove(loggers, Logger.defaultLogger), logger) : loggers
        ),
        Logger.withMinimumLogLevel(LogLevel.fromLiteral(level)),
        Effect.annotateLogs(annotations)
      )
    })
