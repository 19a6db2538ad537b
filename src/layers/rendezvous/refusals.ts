import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"

const quietMillis = 60_000
const longestText = 300

/** The words come from another machine. */
const printable = (text: string) => text.slice(0, longestText).replace(/\p{Cc}/gu, " ")

/** Tells of refused nodes once a minute at most. The node itself may be where nobody looks, while the job goes on short. */
export const refusalWarner = (
  warn: (message: string) => Effect.Effect<void>
): ((node: string, reason: string) => Effect.Effect<void>) => {
  let quietUntil = Number.NEGATIVE_INFINITY
  let untold = 0
  return Effect.fnUntraced(function* (node, reason) {
    const now = yield* Clock.currentTimeMillis
    if (now < quietUntil) return void untold++
    const others = untold === 0 ? "" : ` (${untold} more since the last warning)`
    quietUntil = now + quietMillis
    untold = 0
    yield* warn(`a node at ${printable(node)} was refused${others}: ${printable(reason)}`)
  })
}
