import { type Entry, serialOf } from "./format.js"

export interface Ranking {
  /** The metric that ranks checkpoints. Without one, newer is better. */
  readonly score?: string | undefined
  /** Which end of the score is best: `max` unless given. */
  readonly order?: "max" | "min" | undefined
}

export interface Retention extends Ranking {
  /** How many to keep besides the latest, if that is not among them. All, unless given. */
  readonly keep?: number | undefined
}

/** What is wrong with a checkpoint that is intact, but must not take a good one's place. */
export const doubtOf = ({ empty, metrics }: Entry): string | undefined => {
  if (empty) return "it is empty"
  const [name, value] = Object.entries(metrics).find(([, value]) => !Number.isFinite(value)) ?? []
  return name === undefined ? undefined : `its metric "${name}" is ${value}`
}

/** 0 for a good checkpoint. Of the others, one with files is worth more than one without. */
export const gradeOf = ({ empty, metrics }: Entry): number =>
  (empty ? 2 : 0) + (Object.values(metrics).every(Number.isFinite) ? 0 : 1)

/** NaN if the metric is missing. */
const scoreOf = ({ metrics }: Entry, score: string | undefined): number =>
  score !== undefined && Object.hasOwn(metrics, score) ? (metrics[score] ?? Number.NaN) : Number.NaN

export const newestFirst = (a: Entry, b: Entry): number => serialOf(b.name) - serialOf(a.name)

/** NaN and missing scores come last in both orders, and the newer wins a tie. */
export const bestFirst =
  ({ order, score }: Ranking) =>
  (a: Entry, b: Entry): number => {
    const [x, y] = [scoreOf(a, score), scoreOf(b, score)]
    if (Number.isNaN(x) !== Number.isNaN(y)) return Number.isNaN(x) ? 1 : -1
    if (x === y || Number.isNaN(x)) return newestFirst(a, b)
    return x < y === (order === "min") ? -1 : 1
  }

/**
 * The checkpoints that may go. It never names the latest, or `spared`. The grade counts before the score, and none of a
 * better grade than the latest goes.
 */
export const surplusOf = (
  retention: Retention,
  stored: ReadonlyArray<Entry>,
  spared?: string
): ReadonlyArray<Entry> => {
  const [latest] = retention.keep === undefined ? [] : stored.toSorted(newestFirst)
  if (latest === undefined) return []
  const byScore = bestFirst(retention)
  return stored
    .filter((entry) => gradeOf(entry) >= gradeOf(latest))
    .sort((a, b) => gradeOf(a) - gradeOf(b) || byScore(a, b))
    .slice(retention.keep)
    .filter((entry) => entry !== latest && entry.name !== spared)
}
