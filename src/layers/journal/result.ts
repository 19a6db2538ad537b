import { join } from "node:path"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as ParseResult from "effect/ParseResult"
import * as Schema from "effect/Schema"
import { Rank, Ranks } from "../../errors/fields.js"
import type { RunFolderError } from "../../errors/runFolder.js"
import { readText, unlessMissing } from "../platform/files.js"
import { formatVersion, ifNewer, reading, refusal } from "./runFolder.js"

/** Fields that a later release added are kept as they are. */
const more = Schema.Record({ key: Schema.String, value: Schema.Unknown })

const StoredFailure = Schema.Struct(
  {
    _tag: Schema.String,
    ranks: Ranks,
    message: Schema.String,
    /** An earlier release stored none, and a later one may store a category that this one does not know. */
    category: Schema.optional(Schema.String)
  },
  more
)
export type StoredFailure = typeof StoredFailure.Type

const Reporter = Schema.Struct({ rank: Rank, host: Schema.String, summary: Schema.String })

const Time = Schema.String.pipe(Schema.filter((text) => !Number.isNaN(Date.parse(text)) || "Expected an ISO 8601 time"))

/** What was amiss at the end, in words. The outcome alone does not show it. */
const troubles = { hung: Schema.optional(Schema.String), diverged: Schema.optional(Schema.String) }

const AttemptResult = Schema.Struct(
  {
    attempt: Schema.NonNegativeInt,
    worldSize: Schema.Int,
    warm: Schema.Boolean,
    startedAt: Time,
    endedAt: Schema.NullOr(Time),
    failure: Schema.NullOr(StoredFailure),
    casualties: Ranks,
    /** Null while it runs. `lost` says that its supervisor died before a verdict. */
    outcome: Schema.optional(Schema.NullOr(Schema.Literal("succeeded", "failed", "resized", "interrupted", "lost"))),
    reporters: Schema.optional(Schema.Array(Reporter)),
    /** What the verdict says beside the failure. */
    notes: Schema.optional(Schema.Array(Schema.String)),
    ...troubles
  },
  more
)
export type AttemptResult = typeof AttemptResult.Type

/** The contents of `result.json`. */
export const RunResult = Schema.Struct({
  version: Schema.Literal(formatVersion),
  runId: Schema.String,
  status: Schema.Literal("running", "succeeded", "failed", "interrupted"),
  exitCode: Schema.NullOr(Schema.Int),
  /** What ended the job. It need not belong to an attempt: the nodes may never have met. */
  failure: Schema.optional(Schema.NullOr(StoredFailure)),
  ...troubles,
  command: Schema.optional(Schema.String),
  schedulerId: Schema.optional(Schema.String),
  attempts: Schema.Array(AttemptResult)
})
export type RunResult = typeof RunResult.Type

export const resultFile = (directory: string): string => join(directory, "result.json")

export const parseResult = (file: string, text: string): Either.Either<RunResult, RunFolderError> => {
  const damaged = (how: string) =>
    refusal(file, `is damaged (${how.slice(0, 200)}). Move it aside, and it will be rebuilt from events/.`)
  const json = Either.try((): unknown => JSON.parse(text))
  if (Either.isLeft(json)) return Either.left(damaged(text.trim() === "" ? "it is empty" : "it is not valid JSON"))
  const newer = ifNewer(file, json.right)
  if (newer !== undefined) return Either.left(newer)
  return Either.mapLeft(Schema.decodeUnknownEither(RunResult)(json.right), (error) => {
    const [issue] = ParseResult.ArrayFormatter.formatErrorSync(error)
    return damaged(`${["$", ...(issue?.path ?? [])].map(String).join(".")}: ${issue?.message}`)
  })
}

/** The folder's `result.json`, if it has one. */
export const readResult = Effect.fnUntraced(function* (
  directory: string
): Effect.fn.Return<RunResult | undefined, RunFolderError> {
  const file = resultFile(directory)
  const text = yield* reading(file, () => unlessMissing(() => readText(file)))
  return text === undefined ? undefined : yield* parseResult(file, text)
})
