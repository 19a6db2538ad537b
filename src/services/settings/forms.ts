/** The kinds of value that settings have, and how each may be spelled in a flag, a variable or an option. */
import * as Duration from "effect/Duration"
import * as Option from "effect/Option"

/** `A` is the value. `I` is the type of an option that gives it, and `T` the text that the option takes as well. */
export interface Form<A, I = A, T = never> {
  /** The placeholder for the value in the help. A switch has none. */
  readonly takes: string | undefined
  /** Completes the sentence "NAME must be ...". */
  readonly expected: string
  /** Reads any spelling, and does not check the range. */
  decode(input: unknown): Option.Option<A>
  /** Checks the range of the value that `decode` read from `input`. */
  allows(value: A, input: unknown): boolean
  /** These are never set: they only carry the types. */
  readonly Input?: I
  readonly Text?: T
}

/** The value, if it is well spelled and in range. */
export const read = <A>(form: Form<A, unknown, unknown>, input: unknown): Option.Option<A> =>
  Option.filter(form.decode(input), (value) => form.allows(value, input))

const always = () => true

const meansNoLimit = (input: unknown) => input === "off" || input === "-1" || input === -1

const units: Record<string, number> = { ms: 1, s: 1000, m: 60_000, min: 60_000, h: 3_600_000, d: 86_400_000 }

/** The spellings of a duration that Effect's `DurationInput` lacks. */
type DurationText = "off" | `${number}${"" | "ms" | "s" | "m" | "min" | "h" | "d"}`

/** A bare number is seconds in text, as in torchrun, and milliseconds as a JavaScript number, as in Effect. */
const decodeDuration = (input: unknown): Option.Option<Duration.Duration> => {
  if (meansNoLimit(input)) return Option.some(Duration.infinity)
  if (typeof input !== "string") return Duration.decodeUnknown(input)
  const [, amount, unit = "s"] = /^((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?) ?(ms|s|m|min|h|d)?$/.exec(input) ?? []
  const millis = Number(amount) * (units[unit] ?? Number.NaN)
  return millis <= Number.MAX_SAFE_INTEGER ? Option.some(Duration.millis(millis)) : Duration.decodeUnknown(input)
}

export const durationSpellings = "seconds, or with a unit as in 500ms, 10m or 2h"

/** A duration that may be zero or off. */
export const Time: Form<Duration.Duration, Duration.DurationInput, DurationText> = {
  takes: "TIME",
  expected: `a duration (${durationSpellings}) or off`,
  decode: decodeDuration,
  // Effect reads NaN and a negative duration as zero, which is not what their author meant.
  allows: (duration, input) => !Duration.isZero(duration) || !/^(-|NaN)/.test(String(input))
}

/** A duration above zero, or off. Zero would end every job at once, though many programs take it to mean off. */
export const Timeout: typeof Time = {
  ...Time,
  expected: `a duration above 0 (${durationSpellings}) or off`,
  allows: (duration) => !Duration.isZero(duration)
}

/** A `Timeout`, or `auto` for one that is learned from the job. */
export const LearnedTimeout: Form<Duration.Duration | "auto", Duration.DurationInput, DurationText | "auto"> = {
  takes: Timeout.takes,
  expected: `a duration above 0 (${durationSpellings}) or off, or auto`,
  decode: (input) => (input === "auto" ? Option.some(input) : decodeDuration(input)),
  allows: (limit, input) => limit === "auto" || Timeout.allows(limit, input)
}

const decodeNumber = (input: unknown) =>
  Option.liftPredicate(input === "" ? Number.NaN : Number(input), (number) => !Number.isNaN(number))

export const integer = (min: number, max: number): Form<number> => ({
  takes: "N",
  expected: `a whole number from ${min} to ${max}`,
  decode: decodeNumber,
  allows: (number) => Number.isInteger(number) && number >= min && number <= max
})

export const integers = (min: number, max: number): Form<ReadonlyArray<number>> => ({
  takes: "N,...",
  expected: `a comma list of whole numbers from ${min} to ${max}`,
  decode: (input) => {
    const items = Array.isArray(input) ? input : `${input}`.split(",").filter((item) => item.trim() !== "")
    return Option.all(items.map(decodeNumber))
  },
  allows: (numbers) => numbers.every((number) => integer(min, max).allows(number, number))
})

/** A number of restarts. No limit is always read as -1. */
export const Restarts: Form<number> = {
  takes: "N",
  expected: "a whole number of 0 or more, or -1 for no limit",
  decode: (input) => Option.map(decodeNumber(input), (count) => (count > Number.MAX_SAFE_INTEGER ? -1 : count)),
  allows: (count) => Number.isInteger(count) && count >= -1
}

/** A count from 1 up. `word`, `off` and -1 mean no limit, which is read as `undefined`. */
export const countOr = <Word extends string>(word: Word): Form<number | undefined, number, Word | "off"> => ({
  takes: "N",
  expected: `a whole number of 1 or more, or ${word}`,
  decode: (input) => (input === word || meansNoLimit(input) ? Option.some(undefined) : decodeNumber(input)),
  allows: (count = 1) => count >= 1 && count === Math.trunc(count)
})

/** A part of a whole. In text, a bare 1 could mean 1% or all, so only a fraction below that may go without its sign. */
export const Share: Form<number, number, `${number}%`> = {
  takes: "PERCENT",
  expected: "a share above 0, as in 3% or 0.03, and at most 100%",
  decode: (input) =>
    typeof input === "string" && input.endsWith("%")
      ? Option.map(decodeNumber(input.slice(0, -1)), (percent) => percent / 100)
      : decodeNumber(input),
  allows: (share, input) => share > 0 && (share < 1 || (share === 1 && input !== "1"))
}

/** A number of bytes. `off` is read as `undefined`. */
export const Size: Form<number | undefined, number, string> = {
  takes: "SIZE",
  expected: "a size of 1kB or more, as in 500kB, 100MB or 1GiB, or off",
  decode: (input) => {
    if (meansNoLimit(input)) return Option.some(undefined)
    const [, amount, prefix = "", binary] = /^(\d+\.?\d*) ?(?:([kmgt])(i)?)?b?$/i.exec(`${input}`) ?? []
    const power = prefix === "" ? 0 : "kmgt".indexOf(prefix.toLowerCase()) + 1
    return decodeNumber(Math.floor(Number(amount) * (binary ? 1024 : 1000) ** power))
  },
  allows: (bytes = 1000) => bytes >= 1000
}

export const choice = <const A extends string>(takes: string, ...words: ReadonlyArray<A>): Form<A> => ({
  takes,
  expected: `one of ${words.join(", ")}`,
  decode: (input) => Option.fromNullable(words.find((word) => word === input)),
  allows: always
})

export const Switch: Form<boolean> = {
  takes: undefined,
  expected: "1 or 0",
  decode: (input) => {
    const text = `${input}`
    if (/^(true|yes|on)$/i.test(text)) return Option.some(true)
    if (/^(false|no|off)$/i.test(text)) return Option.some(false)
    return /^-?\d+$/.test(text) ? Option.some(Number(text) !== 0) : Option.none()
  },
  allows: always
}

export const text = (takes: string): Form<string> => ({
  takes,
  expected: "some text",
  decode: (input) => (typeof input === "string" ? Option.some(input) : Option.none()),
  allows: always
})

export const nonEmptyText = (takes: string): Form<string> => ({ ...text(takes), allows: (given) => given !== "" })

export interface Endpoint {
  /** An IPv6 address is without its brackets. */
  readonly host: string
  readonly port: number | undefined
  /** Present where it was written, as it often is in etcd's endpoints. */
  readonly scheme?: "http" | "https"
}

export const readEndpoint = (text: string): Endpoint | undefined => {
  const [, scheme, bracketed, name, digits] =
    /^(?:(https?):\/\/)?(?:\[([0-9a-f:.]+(?:%[\w.-]+)?)\]|([\w.-]+))(?::(\d+))?\/?$/i.exec(text) ?? []
  const host = bracketed ?? name
  const port = digits === undefined ? undefined : Number(digits)
  if (host === undefined || (port ?? 0) > 65535) return undefined
  return scheme === undefined
    ? { host, port }
    : { host, port, scheme: scheme.toLowerCase() === "https" ? "https" : "http" }
}

/** Where a server listens. A bare port is on loopback, and `off` is read as `undefined`. */
export const ListenAddress: Form<{ readonly host: string; readonly port: number } | undefined, number | string> = {
  takes: "[ADDR:]PORT",
  expected: "PORT, ADDRESS:PORT or off",
  decode: (input) => {
    const text = `${input}`
    if (text === "off") return Option.some(undefined)
    const { host, port } = readEndpoint(/^\d+$/.test(text) ? `127.0.0.1:${text}` : text) ?? {}
    return host === undefined || port === undefined ? Option.none() : Option.some({ host, port })
  },
  allows: always
}
