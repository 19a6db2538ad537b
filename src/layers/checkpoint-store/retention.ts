import { type Entry, serialOf } from "./format.js"

export interface Retention {
  /** How many to keep besides the latest, if that is not among them. All, unless given. */
  readonly keep?: number | undefined
  /** The metric that ranks checkpoints. Without one, newer is better. */
  readonly score?: string | undefined
  /** Which end of the score is best: `max` unless given. */
  readonly order?: "max" | "min" | undefined
}

/** NaN if the metric is missing. */
const scoreOf = ({ metrics }: Entry, score: string | undefined): number =>
  score !== undefined && Object.hasOwn(metrics, score) ? (metrics[score] ?? Number.NaN) : Number.NaN

/** Best first. NaN and missing scores come last in both orders, and the newer wins a tie. */
const compare =
  ({ order, score }: Retention) =>
  (a: Entry, b: Entry): number => {
    const [x, y] = [scoreOf(a, score), scoreOf(b, score)]
    if (Number.isNaN(x) !== Number.isNaN(y)) return Number.isNaN(x) ? 1 : -1
    if (x === y || Number.isNaN(x)) return serialOf(b.name) - serialOf(a.name)
    return x < y === (order === "min") ? -1 : 1
  }

/**
 * Gives a function that takes each new checkpoint, and says which to delete. It never names the new one, or `spared`.
 * The ranking is kept between calls, so that a call makes a logarithmic number of comparisons.
 */
export const makeRetainer = (retention: Retention, stored: ReadonlyArray<Entry>) => {
  const order = compare(retention)
  const ranked = retention.keep === undefined ? [] : stored.toSorted(order)
  return (latest: Entry, spared?: string): ReadonlyArray<Entry> => {
    if (retention.keep === undefined) return []
    let [low, high] = [0, ranked.length]
    while (low < high) {
      const middle = (low + high) >>> 1
      if (order(ranked[middle] ?? latest, latest) < 0) low = middle + 1
      else high = middle
    }
    ranked.splice(low, 0, latest)
    const surplus = ranked.splice(retention.keep)
    const stays = (entry: Entry) => entry === latest || entry.name === spared
    ranked.push(...surplus.filter(stays))
    return surplus.filter((entry) => !stays(entry))
  }
}
