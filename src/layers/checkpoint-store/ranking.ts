/** The score and its order belong to the folder, so that a command line which forgets them deletes nothing. */
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import { type Place, unusable } from "./catalog.js"
import * as Format from "./format.js"
import { type Ranking, type Retention, surplusOf } from "./retention.js"
import { replaceDurably } from "./storage.js"

const describe = ({ order, score }: Ranking) => `the ${order === "min" ? "lowest" : "highest"} "${score}"`

const readRanking = Effect.fnUntraced(function* (place: Place) {
  const bytes = yield* place.storage.read(`${place.directory}/${Format.rankingFile}`)
  if (Option.isNone(bytes)) return undefined
  return yield* Either.mapLeft(Format.parseFile(Format.Ranking, bytes.value), ({ newer, reason }) =>
    unusable(
      place,
      `${Format.rankingFile} ${reason}`,
      newer ? "Upgrade Regroup." : "Delete that file, and give --checkpoint-score and --checkpoint-order again."
    )
  )
})

/** Gives the retention that holds from now on: what the job says, and for the rest what is stored. */
export const settleRanking = Effect.fnUntraced(function* (
  place: Place,
  given: Retention,
  kept: ReadonlyArray<Format.Entry>,
  warn: (message: string) => Effect.Effect<void>
) {
  const stored = yield* readRanking(place)
  const score = given.score ?? stored?.score
  const order = given.order ?? (stored !== undefined && score === stored.score ? stored.order : "max")
  const retention: Retention = { keep: given.keep, score, order }
  if (score === undefined || (score === stored?.score && order === stored.order)) return retention

  const goneAnyway = new Set(surplusOf({ ...stored, keep: given.keep }, kept))
  const going = surplusOf(retention, kept).flatMap((entry) => (goneAnyway.has(entry) ? [] : [entry.name]))
  if (stored !== undefined) {
    const more = going.length > 10 ? ` and ${going.length - 10} more` : ""
    const effect =
      going.length === 0
        ? "That deletes none now, but later saves will displace other ones"
        : `The next commit deletes ${going.slice(0, 10).join(", ")}${more}`
    yield* warn(
      `${place.directory} kept the checkpoints with ${describe(stored)}, and now keeps ${describe(retention)}. ${effect}`
    )
  }
  const text = Format.printLine(Format.Ranking, { version: Format.formatVersion, score, order })
  yield* replaceDurably(place.storage, place.directory, Format.rankingFile, text)
  return retention
})
