import * as Either from "effect/Either"
import * as Predicate from "effect/Predicate"
import * as Schema from "effect/Schema"
import { JobEvent, ProgressRow } from "../../services/Journal.js"

type Fields = Readonly<Record<string | symbol, unknown>>

const isCount = (value: unknown) => Predicate.isNumber(value) && Number.isSafeInteger(value) && value >= 0
const isFigure = (value: unknown) => value === undefined || Number.isFinite(value)
const states: ReadonlySet<unknown> = new Set(ProgressRow.fields.state.literals)

const isRow = (row: unknown) =>
  Predicate.isRecord(row) &&
  isCount(row.first) &&
  isCount(row.last) &&
  states.has(row.state) &&
  isFigure(row.step) &&
  isFigure(row.age) &&
  (row.collective === undefined || isCount(row.collective)) &&
  (row.operation === undefined || Predicate.isString(row.operation)) &&
  (row.mixed === undefined || Predicate.isBoolean(row.mixed))

/**
 * Reports and snapshots are nearly all of a long journal, and their Schema costs more than all the rest of reading it.
 * This accepts those that the Schema would accept unchanged. Any other line goes through the Schema.
 */
const isPlain = (json: Fields): json is Fields & JobEvent =>
  json._tag === "Reported"
    ? isCount(json.attempt) &&
      isCount(json.rank) &&
      isFigure(json.step) &&
      Predicate.isRecord(json.metrics) &&
      Object.values(json.metrics).every(Number.isFinite)
    : json._tag === "Progress" && isCount(json.attempt) && Array.isArray(json.ranks) && json.ranks.every(isRow)

const decode = Schema.decodeUnknownEither(JobEvent)
const hasKnownTag = Schema.is(JobEvent.pipe(Schema.pick("_tag")))

/** The event in a journal's line. A tag that a later release added is `unknown`, which is no damage. */
export const decodeEvent = (json: Fields): JobEvent | "unknown" | "damaged" => {
  if (isPlain(json)) return json
  return Either.getOrElse(decode(json), () =>
    Predicate.isString(json._tag) && !hasKnownTag(json) ? "unknown" : "damaged"
  )
}
