import * as Schema from "effect/Schema"

/*
 * How an Effect worker in a process joins its application's trace and logger. These messages stay on their node, and
 * the watchdog never sees them.
 */

/** The span of one rank in one attempt. */
export const rankSpan = "regroup.worker"

export const SpanIdentity = Schema.Struct({ traceId: Schema.String, spanId: Schema.String, sampled: Schema.Boolean })
export type SpanIdentity = typeof SpanIdentity.Type

const Fields = Schema.Record({ key: Schema.String, value: Schema.Unknown })

const Level = Schema.Literal("All", "Fatal", "Error", "Warning", "Info", "Debug", "Trace", "None")

/** Nanoseconds since 1970. */
const Time = Schema.BigInt

/** The errors of a cause, as they are printed. An interruption has none. */
const Failure = Schema.Array(Schema.Struct({ name: Schema.String, message: Schema.String, stack: Schema.String }))
export type Failure = typeof Failure.Type

/** Part of `Welcome`. */
export const Telemetry = Schema.Struct({
  /** The rank's span, which the application holds. */
  parent: SpanIdentity,
  level: Level,
  annotations: Fields,
  /** Whether the application has a logger, and a tracer, of its own. Without one, nothing is sent for it. */
  logs: Schema.Boolean,
  spans: Schema.Boolean
})
export type Telemetry = typeof Telemetry.Type

const Log = Schema.TaggedStruct("Log", {
  level: Level,
  parts: Schema.Array(Schema.Unknown),
  annotations: Fields,
  logSpans: Schema.Array(Schema.Struct({ label: Schema.String, startTime: Schema.Number })),
  failure: Schema.optional(Failure),
  span: Schema.optional(SpanIdentity)
})

const SpanStarted = Schema.TaggedStruct("SpanStarted", {
  id: Schema.String,
  name: Schema.String,
  kind: Schema.Literal("internal", "server", "client", "producer", "consumer"),
  parent: Schema.optional(SpanIdentity),
  at: Time
})

const SpanEnded = Schema.TaggedStruct("SpanEnded", {
  id: Schema.String,
  attributes: Fields,
  events: Schema.Array(Schema.Struct({ name: Schema.String, at: Time, attributes: Fields })),
  links: Schema.Array(Schema.Struct({ span: SpanIdentity, attributes: Fields })),
  failure: Schema.optional(Failure),
  at: Time
})

export const fromWorker = [Log, SpanStarted, SpanEnded] as const
export type TelemetryMessage = (typeof fromWorker)[number]["Type"]

export const identityOf = ({ sampled, spanId, traceId }: SpanIdentity): SpanIdentity => ({ traceId, spanId, sampled })
