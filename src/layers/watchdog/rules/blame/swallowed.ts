import * as Effect from "effect/Effect"
import { formatRanks } from "../../../../errors/format.js"
import { caught, type Innermost, innermost } from "../../../../errors/innermost.js"
import { exceptionIn } from "../../../../errors/printed.js"
import { finalWords, isCasualtyText, isControlFlow, timeoutIn } from "../../../../errors/signatures.js"
import { type RankState, rankNumbers } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"
import { errorOf, recentDeath } from "./deaths.js"

const lastLinesOf = ({ exit }: RankState) => (exit?.lastOutput ?? "").split("\n")

/** A script may well go on after a timeout, but hardly after the loss of a peer. */
const lostPeer = (rank: RankState) =>
  [...lastLinesOf(rank), ...(rank.handling.suspect ? [finalWords(rank.handling.suspect)] : [])].some(
    (words) => isCasualtyText(words) && timeoutIn(words) === undefined
  )

const lastErrorOf = (state: RankState): Innermost | undefined => {
  const { exit, rank } = state
  const { suspect } = state.handling
  const death = recentDeath(state, "thread")
  if (suspect !== undefined && !isControlFlow(suspect.summary)) return innermost(suspect, rank, caught)
  if (death !== undefined) return errorOf(death, rank)
  const printed = exceptionIn(exit?.lastOutput ?? "", Number.POSITIVE_INFINITY)
  return printed && innermost(printed, rank, caught)
}

/**
 * Warns where every rank exits with 0, though one left in mid-run. That is seen from its peers, which lost it or went
 * on to more collectives: an exception in the output is no sign by itself.
 */
export const swallowed = perAttempt((watch) => {
  const warn = Effect.suspend(() => {
    const lost = new Set(watch.ranks.filter(lostPeer))
    const furthest = watch.ranks.reduce((most, { position }) => Math.max(most, position?.total ?? 0), 0)
    const isBehind = ({ position }: RankState) => (position?.total ?? furthest) < furthest
    const left = watch.ranks.filter((rank) => !lost.has(rank) && (lost.size > 0 || isBehind(rank)))
    const errors = left.flatMap((state) => {
      const error = lastErrorOf(state)
      return error === undefined || isCasualtyText(finalWords(error)) ? [] : [{ rank: state.rank, ...error }]
    })
    const lead = "every rank exited with code 0, but the work may be unfinished"
    const after = lost.size > 0 ? `${formatRanks(rankNumbers([...lost]))} lost a peer` : "others went on without it"
    const [first] = errors
    if (first !== undefined) {
      const ranks = errors.filter(({ summary }) => summary === first.summary).map(({ rank }) => rank)
      const message = `${lead}: ${formatRanks(ranks)} left after ${first.summary} (${first.place}), and ${after}`
      return watch.warn("swallowed", message, { ranks, stacks: [{ ranks, stack: first.traceback }] })
    }
    if (lost.size === 0 || left[0] === undefined) return Effect.void
    const ranks = rankNumbers(left.some(isBehind) ? left.filter(isBehind) : left)
    const words = lastLinesOf(left.find(isBehind) ?? left[0]).at(-1)
    const last = words ? `; the last output of rank ${ranks[0]} is: ${words.slice(0, 300)}` : ""
    return watch.warn("swallowed", `${lead}: ${formatRanks(ranks)} left, and ${after}${last}`, { ranks })
  })

  return { conclude: (outcome) => Effect.as(outcome._tag === "Succeeded" ? warn : Effect.void, outcome) }
})
