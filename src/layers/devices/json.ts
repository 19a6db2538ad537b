import * as Data from "effect/Data"
import * as Either from "effect/Either"
import * as ParseResult from "effect/ParseResult"
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { RankTableError } from "../../errors/devices.js"
import { nearest } from "../../errors/suggest.js"
import { describeCause } from "../platform/files.js"

/* The JSON files that describe devices, which other programs write and people edit. */

/** A pretty-printed table of 16,384 devices has about 4 MiB and 7 levels. */
export const limits = { bytes: 64 * 1024 * 1024, depth: 64 }

export type Path = ReadonlyArray<PropertyKey>

/** What is wrong with a file, and where. */
export class Fault extends Data.TaggedError("Fault")<{
  readonly path: Path
  readonly reason: string
  /** Its writer may not have finished, so it is worth reading again. */
  readonly pending?: boolean
}> {}

export const fault = (path: Path, reason: string): Either.Either<never, Fault> =>
  Either.left(new Fault({ path, reason }))

export const pending = (path: Path, reason: string): Either.Either<never, Fault> =>
  Either.left(new Fault({ path, reason, pending: true }))

export const formatPath = (path: Path): string =>
  `$${path.map((key) => (typeof key === "number" ? `[${key}]` : `.${String(key)}`)).join("")}`

export const inFile = (file: string, { path, reason }: Fault): RankTableError =>
  new RankTableError({ ranks: [], file, path: formatPath(path), reason })

/** The error for a file as a whole. */
export const refusal = (file: string, reason: string): RankTableError => inFile(file, new Fault({ path: [], reason }))

/** A value from a file, short enough for a message. */
export const quote = (value: unknown): string => {
  const text = JSON.stringify(value) ?? "nothing"
  return text.length > 60 ? `${text.slice(0, 59)}…` : text
}

/** Measures the text before it is parsed: how deep it goes, and whether it stops in the middle of a value. */
const scan = (text: string): { readonly deepest: number; readonly open: boolean } => {
  let depth = 0
  let deepest = 0
  let inString = false
  for (let i = 0; i < text.length && deepest <= limits.depth; i++) {
    const character = text[i]
    if (character === '"') inString = !inString
    else if (inString) i += character === "\\" ? 1 : 0
    else if (character === "{" || character === "[") deepest = Math.max(deepest, ++depth)
    else if (character === "}" || character === "]") depth--
  }
  return { deepest, open: depth > 0 || inString }
}

/** Integers too long for a double pass through as marked text, so that unknown keys keep their exact values. */
const mark = "\\u0000exact:"
const stringOrLongInteger = /"[^"\\]*(?:\\.[^"\\]*)*"|(?<![\d.eE+-])-?\d{16,}(?![\d.eE])/g

const parseExactly = (text: string): unknown => {
  const json: unknown = JSON.parse(text)
  if (!/\d{16}/.test(text)) return json
  return JSON.parse(text.replace(stringOrLongInteger, (token) => (token[0] === '"' ? token : `"${mark}${token}"`)))
}

export const formatJson = (json: unknown): string =>
  `${JSON.stringify(json, null, 2).replace(/"\\u0000exact:(-?\d+)"/g, "$1")}\n`

const zeroBytes =
  "the file is not valid JSON: it has zero bytes. If it is UTF-16, save it with a byte-order mark, or as UTF-8"

export const parseJson = (text: string): Either.Either<unknown, Fault> => {
  if (text.trim() === "") return pending([], "the file is empty")
  const { deepest, open } = scan(text)
  if (deepest > limits.depth) return fault([], `the file is nested more than ${limits.depth} levels deep`)
  try {
    return Either.right(parseExactly(text))
  } catch (cause) {
    if (text.includes("\0")) return fault([], zeroBytes)
    const [what = "", digits] = describeCause(cause).split(/ (?:in JSON )?at position (\d+).*/s)
    const position = digits === undefined ? undefined : Number(digits)
    const atEnd = position === undefined ? /end of JSON/.test(what) : position >= text.trimEnd().length
    if (open && atEnd) return pending([], "the file ends in the middle of its JSON, as if half written")
    const line = position === undefined ? "" : ` on line ${text.slice(0, position).split("\n").length}`
    return fault(
      [],
      `the file is not valid JSON${line}: ${what.replace(/\s+/g, " ").replace(/ is not valid JSON$/, "")}`
    )
  }
}

/** Text, given as a string or as a whole number. */
const textWhere = (expected: string, read: (text: string) => string | undefined) =>
  Schema.transformOrFail(Schema.Unknown, Schema.String, {
    decode: (input, _, ast) => {
      const text = typeof input === "string" || Number.isSafeInteger(input) ? read(String(input)) : undefined
      return text === undefined
        ? ParseResult.fail(new ParseResult.Type(ast, input, expected))
        : ParseResult.succeed(text)
    },
    encode: ParseResult.succeed
  })

/** A count or a numeric id, as the decimal string that HCCL wants. */
export const Digits = textWhere("a whole number of 0 or more", (text) =>
  /^\s*\d{1,15}\s*$/.test(text) ? `${Number(text)}` : undefined
)

export const Name = textWhere("some text", (text) =>
  /^[^\p{Cc}]+$/u.test(text) ? text.trim() || undefined : undefined
)

export const list = <A, I>(item: Schema.Schema<A, I>): Schema.Schema<ReadonlyArray<A>, ReadonlyArray<I>> =>
  Schema.Array(item).annotations({ message: () => "a list" })

export const object = <Fields extends Schema.Struct.Fields>(fields: Fields): Schema.Struct<Fields> =>
  Schema.Struct(fields).annotations({ message: () => "an object" })

const valueAt = (json: unknown, path: Path): unknown =>
  path.reduce((value, key) => (Predicate.hasProperty(value, key) ? value[key] : undefined), json)

/** Keys that are spelt much like a needed one, and mean something else. */
const lookalikes = new Set(["device_ip", "device_id", "server_ip", "server_id", "super_device_id", "server_list"])

/** The fault of an object that lacks `key`, naming the key that was probably meant for it. */
export const missingKey = (json: unknown, path: Path, key: string): Fault => {
  const holder = valueAt(json, path)
  const others = Predicate.isRecord(holder) ? Object.keys(holder).slice(0, 100) : []
  const misspelt = others.find((other) => !lookalikes.has(other) && nearest(other, [key]) === key)
  return misspelt === undefined
    ? new Fault({ path, reason: `the key "${key}" is missing` })
    : new Fault({
        path: [...path, misspelt],
        reason: `the key ${quote(misspelt)} seems to be a misspelling of "${key}", which is missing`
      })
}

/** Decodes a document, keeping its unknown keys and their order. */
export const decode = <A, I>(schema: Schema.Schema<A, I>, json: unknown): Either.Either<A, Fault> =>
  Either.mapLeft(
    Schema.decodeUnknownEither(schema, { onExcessProperty: "preserve", propertyOrder: "original" })(json),
    (error) => {
      const { message, path } = ParseResult.ArrayFormatter.formatErrorSync(error)[0] ?? { message: "valid", path: [] }
      const value = valueAt(json, path)
      return value === undefined
        ? missingKey(json, path.slice(0, -1), String(path.at(-1)))
        : new Fault({ path, reason: `it must be ${message}, not ${quote(value)}` })
    }
  )
