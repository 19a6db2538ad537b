import { hostname } from "node:os"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as ParseResult from "effect/ParseResult"
import * as Predicate from "effect/Predicate"
import * as Record from "effect/Record"
import * as Schema from "effect/Schema"
import { cutSummary } from "../../errors/cut.js"
import { AnyValue } from "../../errors/fields.js"
import { framesOf, stackOf } from "../../errors/frames.js"
import type { JobError } from "../../errors/job.js"
import { UserExceptionWithTraceback } from "../../errors/worker.js"
import { summarize } from "../../layers/worker/failure.js"
import { fromText, survivesJson, toText } from "../../layers/worker/payload.js"
import { maxPayloadBytes } from "../../services/protocol/collective.js"
import { toSchema, type ValueSchema } from "../../services/protocol/schema.js"
import type { Link } from "../../services/WorkerLink.js"

/** What a worker process and its `launch` share, so that its result and its failure arrive with their types. */
export interface Schemas<A, E, AI = A, EI = E> {
  readonly success?: ValueSchema<A, AI> | undefined
  readonly error?: ValueSchema<E, EI> | undefined
}

export type { LaunchError, UserFailure } from "../../errors/own.js"

/** Results and failures are JSON, as other languages send them. One that JSON would change goes as text under this key. */
const cloneKey = "$regroup/clone"

const pack = (encoded: unknown) => (survivesJson(encoded) ? encoded : { [cloneKey]: toText(encoded) })

/** Python's NaN, infinities and large integers come as text under this key, wherever they are in the value. */
const numberKey = "$regroup/number"

const withNumbers = (sent: unknown): unknown => {
  if (Array.isArray(sent)) return sent.map(withNumbers)
  if (!Predicate.isRecord(sent) || Object.getPrototypeOf(sent) !== Object.prototype) return sent
  const text = sent[numberKey]
  if (typeof text !== "string") return Record.map(sent, withNumbers)
  return /^-?\d+$/.test(text) ? BigInt(text) : Number(text)
}

const unpack = (sent: unknown) =>
  Predicate.hasProperty(sent, cloneKey) ? fromText(String(sent[cloneKey])) : withNumbers(sent)

export const encodeResult = <A, I>(value: A, schema: ValueSchema<A, I> | undefined): Effect.Effect<unknown> =>
  Effect.sync(() => {
    const encoded = schema === undefined ? value : Schema.encodeSync(toSchema(schema))(value)
    if (encoded === undefined) return undefined
    const packed = pack(encoded)
    const bytes = Buffer.byteLength(JSON.stringify(packed))
    if (bytes > maxPayloadBytes) {
      throw new RangeError(`the worker's result is ${bytes} bytes once encoded, and the limit is ${maxPayloadBytes}`)
    }
    return packed
  })

export const decodeResult = <A, I>(
  result: unknown,
  schema: ValueSchema<A, I> | undefined,
  rank: number
): Effect.Effect<unknown, UserExceptionWithTraceback> =>
  Effect.try({
    try: () => {
      const encoded = unpack(result)
      return schema === undefined ? encoded : Schema.decodeUnknownSync(toSchema(schema))(encoded)
    },
    catch: (error) => {
      const [issue] = ParseResult.isParseError(error) ? ParseResult.ArrayFormatter.formatErrorSync(error) : []
      const reason = issue ? `${["result", ...issue.path].map(String).join(".")}: ${issue.message}` : summarize(error)
      const summary = cutSummary(`a result that does not fit the success Schema: ${reason}`)
      // It is this host that could not read it.
      const where = { ranks: [rank], host: hostname() }
      return new UserExceptionWithTraceback({ ...where, summary, traceback: String(error), error })
    }
  })

/** Converts an expected failure's value. One that does not fit is kept as it is, and no longer claims the type. */
const convert = (error: JobError, by: (value: unknown, traceback: string) => unknown): JobError =>
  error._tag !== "UserExceptionWithTraceback" || !error.expected
    ? error
    : new UserExceptionWithTraceback({
        ...error,
        ...Either.getOrElse(
          Either.try(() => ({ error: by(error.error, error.traceback) })),
          () => ({ expected: false })
        )
      })

/** A value that is too large or too deep for a frame stays behind, so that the traceback still arrives. */
const sendable = (error: JobError): JobError => {
  if (error._tag !== "UserExceptionWithTraceback") return error
  const json = Schema.encodeSync(AnyValue)(error.error)
  if (survivesJson(json) && Buffer.byteLength(JSON.stringify(json)) <= maxPayloadBytes) return error
  return new UserExceptionWithTraceback({ ...error, error: undefined, expected: false })
}

/** The same link, but an expected failure's value goes over it encoded. */
export const encodingFailures = <E, I>({ inbox, send }: Link, schema: ValueSchema<E, I> | undefined): Link => {
  const encode = (error: JobError) =>
    sendable(
      schema === undefined ? error : convert(error, (value) => pack(Schema.encodeUnknownSync(toSchema(schema))(value)))
    )
  return {
    inbox,
    send: (message) => send(message._tag === "Fail" ? { ...message, error: encode(message.error) } : message)
  }
}

export const decodeFailure = <E, I>(error: JobError, schema: ValueSchema<E, I> | undefined): JobError =>
  convert(error, (sent, traceback) => {
    const own = schema === undefined ? unpack(sent) : Schema.decodeUnknownSync(toSchema(schema))(unpack(sent))
    // Its own frames are the decoder's.
    if (own instanceof Error) Reflect.set(own, "stack", stackOf(own, framesOf(traceback)))
    return own
  })
