import * as Data from "effect/Data"
import * as Either from "effect/Either"
import * as ParseResult from "effect/ParseResult"
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { Metrics } from "../../services/protocol/lifecycle.js"

/*
 * What a checkpoint folder holds:
 *
 *   index.jsonl                 the version, then a line for each change
 *   failures.json               how many attempts in a row have failed from one checkpoint
 *   diverged.json               the step before which the next attempt must resume
 *   ranking.json                the score and order by which checkpoints are kept
 *   .regroup-writer-<token>.json  the claim of a node that saves here
 *   000007-step-300/            a checkpoint: the user's files and a manifest
 *   set-aside/000008-step-400/
 *   .regroup-work-<token>/      one attempt's unfinished saves, and what it is deleting
 */

export const formatVersion = 1
export const indexFile = "index.jsonl"
export const streakFile = "failures.json"
export const divergenceFile = "diverged.json"
export const rankingFile = "ranking.json"
export const claimPrefix = ".regroup-writer-"
export const manifestFile = ".regroup-manifest.json"
export const asideFolder = "set-aside"
export const workPrefix = ".regroup-work-"

const namePattern = /^(\d{6,15})-step-(\d{1,16})$/

/** The serial number orders checkpoints, and keeps apart two saves of one step. */
export const nameOf = (serial: number, step: number): string => `${String(serial).padStart(6, "0")}-step-${step}`
export const isName = (name: string): boolean => namePattern.test(name)
export const serialOf = (name: string): number => Number.parseInt(name, 10)
export const stepOf = (name: string): number => Number(namePattern.exec(name)?.[2])

/** No name of this form can lead out of the checkpoint folder, whatever an index says. */
const Name = Schema.String.pipe(
  Schema.filter((name) => isName(name) || `${JSON.stringify(name)} is not a name like 000007-step-300`)
)

const version = Schema.Literal(formatVersion)

/** The files are the parts of a snapshot. */
const snapshot = Schema.optional(Schema.Literal(true))

export const Manifest = Schema.Struct({
  version,
  step: Schema.NonNegativeInt,
  attempt: Schema.NonNegativeInt,
  /** The first release did not store it. */
  worldSize: Schema.optional(Schema.NonNegativeInt),
  snapshot,
  metrics: Metrics,
  files: Schema.Array(
    Schema.Struct({ path: Schema.String, size: Schema.NonNegativeInt, sha256: Schema.optional(Schema.String) })
  )
})
export type Manifest = typeof Manifest.Type

/** Whether a checkpoint's files hold no byte, in the form of an entry's field. */
export const emptiness = ({ files }: Pick<Manifest, "files">): true | undefined =>
  files.every(({ size }) => size === 0) || undefined

export const Streak = Schema.Struct({ version, checkpoint: Name, failures: Schema.NonNegativeInt })

/** What this attempt, or an earlier one, saved from `step` on is spoilt. */
export const Divergence = Schema.Struct({ version, step: Schema.Number, attempt: Schema.NonNegativeInt })

export const Ranking = Schema.Struct({ version, score: Schema.String, order: Schema.Literal("max", "min") })

/** A damaged checkpoint is exempt from retention: it is not deleted, and takes no good one's place. */
export const Entry = Schema.Struct({
  name: Name,
  metrics: Metrics,
  damaged: Schema.optional(Schema.String),
  /** Its files hold no byte. */
  empty: Schema.optional(Schema.Literal(true)),
  snapshot
})
export type Entry = typeof Entry.Type

export const entryOf = (name: string, manifest: Pick<Manifest, "files" | "metrics" | "snapshot">): Entry => ({
  name,
  metrics: manifest.metrics,
  empty: emptiness(manifest),
  snapshot: manifest.snapshot
})

const Change = Schema.Union(
  Schema.Struct({ op: Schema.Literal("add"), ...Entry.fields }),
  Schema.Struct({ op: Schema.Literal("drop"), name: Name })
)

/** `reason` completes a sentence about the file. */
export class Unreadable extends Data.TaggedError("Unreadable")<{ readonly reason: string; readonly newer: boolean }> {}

const corrupt = (detail: string) => new Unreadable({ reason: `is corrupt (${detail})`, newer: false })

const parseJson = (text: string) =>
  Either.try({ try: (): unknown => JSON.parse(text), catch: () => "it is not valid JSON in UTF-8" })

const decode = <A, I>(schema: Schema.Schema<A, I>, json: unknown) =>
  Either.mapLeft(Schema.decodeUnknownEither(schema)(json), (error) => {
    const [issue] = ParseResult.ArrayFormatter.formatErrorSync(error)
    return [issue?.path.join("."), issue?.message.slice(0, 200)].filter(Boolean).join(": ")
  })

const parseVersioned = <A, I>(schema: Schema.Schema<A, I>, text: string, where = ""): Either.Either<A, Unreadable> => {
  const json = parseJson(text)
  const found = Either.isRight(json) && Predicate.hasProperty(json.right, "version") ? json.right.version : undefined
  if (typeof found === "number" && found > formatVersion) {
    const reason = `has version ${found}, and this Regroup reads version ${formatVersion}`
    return Either.left(new Unreadable({ reason, newer: true }))
  }
  return json.pipe(
    Either.flatMap((value) => decode(schema, value)),
    Either.mapLeft((detail) => corrupt(where + detail))
  )
}

export const parseFile = <A, I>(schema: Schema.Schema<A, I>, bytes: Uint8Array): Either.Either<A, Unreadable> =>
  parseVersioned(schema, new TextDecoder().decode(bytes))

export const printLine = <A, I>(schema: Schema.Schema<A, I>, value: NoInfer<A>): string =>
  `${JSON.stringify(Schema.encodeSync(schema)(value))}\n`

export const printAdd = (entry: Entry): string => printLine(Change, { op: "add", ...entry })
export const printDrop = (name: string): string => printLine(Change, { op: "drop", name })

const Header = Schema.Struct({ version })

export const printIndex = (entries: ReadonlyArray<Entry>): string =>
  printLine(Header, { version: formatVersion }) + entries.map(printAdd).join("")

/** Replays the index. A last line that a crash cut short is passed over: the folders tell what it would have. */
export const parseIndex = (bytes: Uint8Array): Either.Either<Map<string, Entry>, Unreadable> =>
  Either.gen(function* () {
    const lines = new TextDecoder().decode(bytes).split(/\r\n|\n|\r/)
    const first = lines.findIndex((line) => line.trim() !== "")
    yield* parseVersioned(Header, lines[first] ?? (yield* Either.left(corrupt("it is empty"))), `line ${first + 1}: `)
    const entries = new Map<string, Entry>()
    for (const [at, line] of lines.entries()) {
      if (at <= first || line.trim() === "") continue
      const json = parseJson(line)
      // A power cut can leave zeros in place of the bytes that were being added.
      if (Either.isLeft(json) && at === lines.length - 1 && /^[{\0]/.test(line)) break
      const { op: _, ...change } = yield* json.pipe(
        Either.flatMap((value) => decode(Change, value)),
        Either.mapLeft((detail) => corrupt(`line ${at + 1}: ${detail}`))
      )
      if ("metrics" in change) entries.set(change.name, change)
      else entries.delete(change.name)
    }
    return entries
  })
