import { hostname } from "node:os"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { AnyValue } from "../../errors/fields.js"
import type { JobError } from "../../errors/job.js"
import { UserExceptionWithTraceback } from "../../errors/worker.js"
import { summarize } from "../../layers/worker/failure.js"
import { fromText, survivesJson, toText } from "../../layers/worker/payload.js"
import { maxPayloadBytes } from "../../services/protocol/collective.js"
import type { Link } from "../../services/WorkerLink.js"

/** What a worker process and its `launch` share, so that its result and its failure arrive with their types. */
export interface Schemas<A, E, AI = A, EI = E> {
  readonly success?: Schema.Schema<A, AI> | undefined
  readonly error?: Schema.Schema<E, EI> | undefined
}

/** A user's failure. `expected` tells a value from the worker's error channel from a defect or a signalled error. */
export type UserFailure<E> = UserExceptionWithTraceback &
  ({ readonly expected: true; readonly error: E } | { readonly expected?: false | undefined })

/** What `launch` can fail with, for a worker that fails with `E`. */
export type LaunchError<E> = Exclude<JobError, UserExceptionWithTraceback> | UserFailure<Exclude<E, JobError>>

/** Results and failures are JSON, as other languages send them. One that JSON would change goes as text under this key. */
const cloneKey = "$regroup/clone"

const pack = (encoded: unknown) => (survivesJson(encoded) ? encoded : { [cloneKey]: toText(encoded) })

const unpack = (sent: unknown) => (Predicate.hasProperty(sent, cloneKey) ? fromText(String(sent[cloneKey])) : sent)

export const encodeResult = <A, I>(value: A, schema: Schema.Schema<A, I> | undefined): Effect.Effect<unknown> =>
  Effect.sync(() => {
    const encoded = schema === undefined ? value : Schema.encodeSync(schema)(value)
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
  schema: Schema.Schema<A, I> | undefined,
  rank: number
): Effect.Effect<unknown, UserExceptionWithTraceback> =>
  Effect.try({
    try: () => {
      const encoded = unpack(result)
      return schema === undefined ? encoded : Schema.decodeUnknownSync(schema)(encoded)
    },
    catch: (error) => {
      const summary = `a result that does not fit the success Schema: ${summarize(error)}`
      // It is this host that could not read it.
      const where = { ranks: [rank], host: hostname() }
      return new UserExceptionWithTraceback({ ...where, summary, traceback: String(error), error })
    }
  })

/** Converts an expected failure's value. One that does not fit is kept as it is, and no longer claims the type. */
const convert = (error: JobError, by: (value: unknown) => unknown): JobError =>
  error._tag !== "UserExceptionWithTraceback" || !error.expected
    ? error
    : new UserExceptionWithTraceback({
        ...error,
        ...Either.getOrElse(
          Either.try(() => ({ error: by(error.error) })),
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
export const encodingFailures = <E, I>({ inbox, send }: Link, schema: Schema.Schema<E, I> | undefined): Link => {
  const encode = (error: JobError) =>
    sendable(schema === undefined ? error : convert(error, (value) => pack(Schema.encodeUnknownSync(schema)(value))))
  return {
    inbox,
    send: (message) => send(message._tag === "Fail" ? { ...message, error: encode(message.error) } : message)
  }
}

export const decodeFailure = <E, I>(error: JobError, schema: Schema.Schema<E, I> | undefined): JobError =>
  convert(error, (sent) => (schema === undefined ? unpack(sent) : Schema.decodeUnknownSync(schema)(unpack(sent))))
