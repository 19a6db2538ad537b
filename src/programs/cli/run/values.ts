/** How the text of a flag or variable becomes a value. Each message completes "FLAG must be ...". */
import * as Duration from "effect/Duration"
import * as Either from "effect/Either"
import * as ParseResult from "effect/ParseResult"
import * as Schema from "effect/Schema"
import { isSignal } from "../../../layers/platform/signals.js"
import type { StreamsByRank } from "../../../layers/worker-group/spec/options.js"
import { readDuration } from "../../readDuration.js"
import { clip } from "../../views/terminal.js"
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

const whole = (text: string, min: number, max: number): number | undefined =>
  /^[+-]?\d+$/.test(text) && Number(text) >= min && Number(text) <= max ? Number(text) : undefined

/** A comma list, of which every item must be readable. */
const listOf = <A>(text: string, read: (item: string) => A | undefined): ReadonlyArray<A> | undefined => {
  const items = text.split(",").filter((item) => item.trim() !== "")
  const values = items.map((item) => read(item.trim())).filter((item) => item !== undefined)
  return values.length === items.length ? values : undefined
}

export const limits = { workersPerNode: 4096, nodes: 100_000 }

export const Text: Value<string> = Schema.String

export const Name = value("some text", (text) => (text === "" ? undefined : text))

export const Switch = value("1 or 0", (text) => {
  if (/^(true|yes|on)$/i.test(text)) return true
  if (/^(false|no|off)$/i.test(text)) return false
  return /^-?\d+$/.test(text) ? Number(text) !== 0 : undefined
})

export const integer = (min: number, max: number = Number.MAX_SAFE_INTEGER): Value<number> =>
  value(`a whole number ${max === Number.MAX_SAFE_INTEGER ? `of ${min} or more` : `from ${min} to ${max}`}`, (text) =>
    whole(text, min, max)
  )

export const integers = (min: number, max: number): Value<ReadonlyArray<number>> =>
  value(`a comma list of whole numbers from ${min} to ${max}`, (text) => listOf(text, (item) => whole(item, min, max)))

const readRanks = (text: string) => listOf(text, (item) => whole(item, 0, Number.MAX_SAFE_INTEGER))

export const Ranks = value("a comma list of ranks", readRanks)

export const RestoreRanks = value("a comma list of different ranks, or -1", (text) => {
  const ranks = text === "-1" ? [-1] : readRanks(text)
  return new Set(ranks).size === ranks?.length ? ranks : undefined
})

/** A count from 1 up. `word` and -1 stand for no limit. */
export const countOr = (word: string): Value<number> =>
  value(`a whole number of 1 or more, or ${word}`, (text) =>
    [word, "off", "-1"].includes(text) ? Number.POSITIVE_INFINITY : whole(text, 1, Number.MAX_SAFE_INTEGER)
  )

export const choice = <const A extends string>(...words: ReadonlyArray<A>): Value<A> =>
  value(`one of ${words.join(", ")}`, (text) => words.find((word) => word === text))

/** A comma list of one or more of the words. */
export const choices = <const A extends string>(...words: ReadonlyArray<A>): Value<ReadonlyArray<A>> =>
  value(`a comma list of ${words.join(", ")}`, (text) => {
    const chosen = listOf(text, (item) => words.find((word) => word === item))
    return chosen?.length ? chosen : undefined
  })

const positive = (text: string) => {
  const duration = readDuration(text)
  return duration === undefined || Duration.isZero(duration) ? undefined : duration
}

const durationForms = "seconds, or with a unit as in 500ms, 10m or 2h"

/** A duration above zero. `off` and -1 are infinite. */
export const Timeout = value(`a duration above 0 (${durationForms}) or off`, positive)

export const Grace = value(`a duration (${durationForms}) or off`, readDuration)

export const Interval = value(`a duration above 0 (${durationForms})`, (text) => {
  const duration = positive(text)
  return duration !== undefined && Duration.isFinite(duration) ? duration : undefined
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

export const Restarts = value("a whole number of 0 or more, or -1 for no limit", (text) =>
  whole(text, -1, Number.MAX_SAFE_INTEGER)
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

/** Those that no process can handle, and those that Node raises in the course of its own work. */
const unusable = ["SIGKILL", "SIGSTOP", "SIGCHLD", "SIGPIPE", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL"]

export const Signals = value("a comma list of signals that can be handled, such as SIGTERM,SIGINT", (text) =>
  listOf(text, (name) => (isSignal(name) && !unusable.includes(name) ? name : undefined))
)

export const Pairs = value<ReadonlyMap<string, string>>("a list such as key1=value1,key2=value2", (text) => {
  const pairs = listOf(text, (item) => {
    const [, key, setting] = /^([^=\s]+)\s*=\s*(.+)$/.exec(item) ?? []
    return key === undefined || setting === undefined ? undefined : ([key, setting] as const)
  })
  return pairs && new Map(pairs)
})

export interface Endpoint {
  /** An IPv6 address is without its brackets. */
  readonly host: string
  readonly port: number | undefined
  /** Present where it was written, as etcd's endpoints often are. */
  readonly scheme?: "http" | "https"
}

const readEndpoint = (text: string): Endpoint | undefined => {
  const [, scheme, bracketed, name, digits] =
    /^(?:(https?):\/\/)?(?:\[([0-9a-f:.]+(?:%[\w.-]+)?)\]|([\w.-]+))(?::(\d+))?\/?$/i.exec(text) ?? []
  const host = bracketed ?? name
  const port = digits === undefined ? undefined : whole(digits, 0, 65535)
  if (host === undefined || (digits !== undefined && port === undefined)) return undefined
  return scheme === undefined
    ? { host, port }
    : { host, port, scheme: scheme.toLowerCase() === "https" ? "https" : "http" }
}

export const Endpoints = value("HOST or HOST:PORT, or for etcd a comma list of them", (text) =>
  listOf(text, readEndpoint)
)

export interface Listen {
  readonly host: string
  readonly port: number
}

export const ListenAddress = value<Listen | "off">("PORT, ADDRESS:PORT or off", (text) => {
  if (text === "off") return text
  const { host, port } = readEndpoint(/^\d+$/.test(text) ? `127.0.0.1:${text}` : text) ?? {}
  return host === undefined || port === undefined ? undefined : { host, port }
})

/** Decodes text by key. `describe` says where a key's text came from, for the message. */
export const decodeAll = <A, I>(
  schema: Schema.Schema<A, I>,
  texts: ReadonlyMap<string, string>,
  describe: (key: string) => string
): Either.Either<A, UsageError> =>
  Either.mapLeft(Schema.decodeUnknownEither(schema)(Object.fromEntries(texts)), (error) => {
    const [issue] = ParseResult.ArrayFormatter.formatErrorSync(error)
    const key = String(issue?.path[0])
    const text = JSON.stringify(clip(texts.get(key) ?? "", 60))
    return new UsageError({ message: `${describe(key)} must be ${issue?.message}, not ${text}.` })
  })
