/** How the text of the command's own flags becomes a value. Each message completes "FLAG must be ...". */
import * as Duration from "effect/Duration"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import * as ParseResult from "effect/ParseResult"
import * as Schema from "effect/Schema"
import { badValue, type InputError } from "../../../errors/settings.js"
import { isSignal } from "../../../layers/platform/signals.js"
import type { StreamsByRank } from "../../../layers/worker-group/spec/options.js"
import * as Forms from "../../../services/settings/forms.js"
import { UsageError } from "../exit.js"

export type Value<A> = Schema.Schema<A, string>

/** A value that is only ever read. `read` gives `undefined` for text that is not `expected`. */
const value = <A>(expected: string, read: (text: string) => A | undefined): Value<A> =>
  Schema.transformOrFail(
    Schema.String,
    Schema.declare((input): input is A => input !== undefined),
    {
      decode: (text, _options, ast) => {
        const result = read(text.trim())
        return result === undefined
          ? ParseResult.fail(new ParseResult.Type(ast, text, expected))
          : ParseResult.succeed(result)
      },
      encode: (input, _options, ast) => ParseResult.fail(new ParseResult.Forbidden(ast, input))
    }
  )

const fromForm = <A>(form: Forms.Form<A, unknown, unknown>): Value<A> =>
  value(form.expected, (text) => Option.getOrUndefined(Forms.read(form, text)))

const whole = (text: string, min: number, max: number): number | undefined =>
  /^[+-]?\d+$/.test(text) && Number(text) >= min && Number(text) <= max ? Number(text) : undefined

/** A comma list, of which every item must be readable. */
const listOf = <A>(text: string, read: (item: string) => A | undefined): ReadonlyArray<A> | undefined => {
  const items = text.split(",").filter((item) => item.trim() !== "")
  const values = items.map((item) => read(item.trim())).filter((item) => item !== undefined)
  return values.length === items.length ? values : undefined
}

export const limits = { workersPerNode: 4096, nodes: 100_000 }

export const Name = value("some text", (text) => (text === "" ? undefined : text))

export const Switch = fromForm(Forms.Switch)

export const integer = (min: number, max: number = Number.MAX_SAFE_INTEGER): Value<number> =>
  value(`a whole number ${max === Number.MAX_SAFE_INTEGER ? `of ${min} or more` : `from ${min} to ${max}`}`, (text) =>
    whole(text, min, max)
  )

export const integers = (min: number, max: number): Value<ReadonlyArray<number>> => fromForm(Forms.integers(min, max))

const readRanks = (text: string) => listOf(text, (item) => whole(item, 0, Number.MAX_SAFE_INTEGER))

export const Ranks = value("a comma list of ranks", readRanks)

export const RestoreRanks = value("a comma list of different ranks, or -1", (text) => {
  const ranks = text === "-1" ? [-1] : readRanks(text)
  return new Set(ranks).size === ranks?.length ? ranks : undefined
})

export const choice = <const A extends string>(...words: ReadonlyArray<A>): Value<A> =>
  fromForm(Forms.choice("", ...words))

/** A comma list of one or more of the words. */
export const choices = <const A extends string>(...words: ReadonlyArray<A>): Value<ReadonlyArray<A>> =>
  value(`a comma list of ${words.join(", ")}`, (text) => {
    const chosen = listOf(text, (item) => words.find((word) => word === item))
    return chosen?.length ? chosen : undefined
  })

export const Timeout = fromForm(Forms.Timeout)

export const Time = fromForm(Forms.Time)

export const Interval = fromForm({
  ...Forms.Timeout,
  expected: `a duration above 0 (${Forms.durationSpellings})`,
  allows: (duration: Duration.Duration) => !Duration.isZero(duration) && Duration.isFinite(duration)
})

export interface NodeRange {
  readonly min: number
  readonly max: number
}

export const Nodes = value<NodeRange>(`N or MIN:MAX, with 1 <= MIN <= MAX <= ${limits.nodes}`, (text) => {
  const parts = text.split(":").map((part) => whole(part, 1, limits.nodes))
  const [min, max] = [parts[0], parts.at(-1)]
  return parts.length <= 2 && min !== undefined && max !== undefined && min <= max ? { min, max } : undefined
})

const deviceKinds = ["auto", "cpu", "gpu", "xpu", "npu"] as const

export const WorkerCount = value(
  `a whole number from 1 to ${limits.workersPerNode}, or one of ${deviceKinds.join(", ")}`,
  (text) => whole(text, 1, limits.workersPerNode) ?? deviceKinds.find((kind) => kind === text)
)

const readStreams = (text: string | undefined) => ([0, 1, 2, 3] as const).find((streams) => `${streams}` === text)

export const Streams = value<StreamsByRank>(
  "0 (none), 1 (stdout), 2 (stderr) or 3 (both), or a list by local rank such as 0:1,1:3",
  (text) => {
    if (!text.includes(":")) return readStreams(text)
    const pairs = listOf(text, (item) => {
      const [, rank, digit] = /^(\d{1,9}):(\d)$/.exec(item) ?? []
      const streams = readStreams(digit)
      return streams === undefined ? undefined : ([Number(rank), streams] as const)
    })
    return pairs && Object.fromEntries(pairs)
  }
)

/** A comma list in which `,,` is a comma. Spaces count. */
export const Substrings: Value<ReadonlyArray<string>> = Schema.transform(Schema.String, Schema.Array(Schema.String), {
  decode: (text) => (text.match(/(?:,,|[^,])+/g) ?? []).map((item) => item.replaceAll(",,", ",")),
  encode: (items) => items.map((item) => item.replaceAll(",", ",,")).join(",")
})

export const stopSignals: ReadonlyArray<NodeJS.Signals> = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"]

/** Those that no process can handle, and those that Node raises in the course of its own work. */
const unusable = ["SIGKILL", "SIGSTOP", "SIGCHLD", "SIGPIPE", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"]

export const Signals = value("a comma list of signals that can be handled, such as SIGTERM,SIGINT", (text) =>
  listOf(text, (word) => [word, `SIG${word}`].filter(isSignal).find((name) => !unusable.includes(name)))
)

export const Pairs = value<ReadonlyMap<string, string>>("a list such as key1=value1,key2=value2", (text) => {
  const pairs = listOf(text, (item) => {
    const [, key, setting] = /^([^=\s]+)\s*=\s*(.+)$/.exec(item) ?? []
    return key === undefined || setting === undefined ? undefined : ([key, setting] as const)
  })
  return pairs && new Map(pairs)
})

export const Endpoints = value("HOST or HOST:PORT, or for etcd a comma list of them", (text) =>
  listOf(text, Forms.readEndpoint)
)

export const asUsageError = ({ message }: InputError): UsageError => new UsageError({ message })

/** Decodes text by key. `describe` says where a key's text came from, for the message. */
export const decodeAll = <A, I>(
  schema: Schema.Schema<A, I>,
  texts: ReadonlyMap<string, string>,
  describe: (key: string) => string
): Either.Either<A, UsageError> =>
  Either.mapLeft(Schema.decodeUnknownEither(schema)(Object.fromEntries(texts)), (error) => {
    const [issue] = ParseResult.ArrayFormatter.formatErrorSync(error)
    const key = String(issue?.path[0])
    return asUsageError(badValue(describe(key), `${issue?.message}`, texts.get(key)))
  })
