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

export const notFinite = ({ metrics }: Entry): ReadonlyArray<string> =>
  Object.keys(metrics).filter((name) => !Number.isFinite(metrics[name]))

/** More than a checkpoint has metrics. */
const emptyGrade = 2 ** 32

/**
 * 0 for a good checkpoint. Each metric that is not finite counts, since some jobs always have one, and any checkpoint with
 * files is worth more than one without.
 */
export const gradeOf = (entry: Entry): number => (entry.empty ? emptyGrade : 0) + notFinite(entry).length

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
 * The checkpoints that may go. It never names `spared`, the latest snapshot, or the latest of the job's own saves. The
 * grade counts before the score, and none of a better grade than the latest goes.
 */
export const surplusOf = (
  retention: Retention,
  stored: ReadonlyArray<Entry>,
  spared?: string
): ReadonlyArray<Entry> => {
  const newest = retention.keep === undefined ? [] : stored.toSorted(newestFirst)
  const [latest] = newest
  if (latest === undefined) return []
  const otherKind = newest.find(({ snapshot }) => snapshot !== latest.snapshot)
  const byScore = bestFirst(retention)
  const best = gradeOf(latest)
  return stored
    .map((entry) => ({ entry, grade: gradeOf(entry) }))
    .filter(({ grade }) => grade >= best)
    .sort((a, b) => a.grade - b.grade || byScore(a.entry, b.entry))
    .map(({ entry }) => entry)
    .slice(retention.keep)
    .filter((entry) => entry !== latest && entry !== otherKind && entry.name !== spared)
}
