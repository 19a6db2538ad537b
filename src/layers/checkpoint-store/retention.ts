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
const gradeOf = (entry: Entry): number => (entry.empty ? emptyGrade : 0) + notFinite(entry).length

/** NaN if the metric is missing. */
const scoreOf = ({ metrics }: Entry, score: string | undefined): number =>
  score !== undefined && Object.hasOwn(metrics, score) ? (metrics[score] ?? Number.NaN) : Number.NaN

/** What an entry is ranked by. A higher `merit` is better. */
export interface Standing {
  readonly entry: Entry
  readonly grade: number
  readonly unscored: number
  readonly merit: number
  readonly serial: number
}

export const standingOf = ({ order, score }: Ranking, entry: Entry): Standing => {
  const value = scoreOf(entry, score)
  const unscored = Number.isNaN(value)
  const merit = unscored ? 0 : order === "min" ? -value : value
  return { entry, grade: gradeOf(entry), unscored: Number(unscored), merit, serial: serialOf(entry.name) }
}

const newestFirst = (a: Standing, b: Standing): number => b.serial - a.serial

/** The grade counts before the score. NaN and missing scores come last in both orders, and the newer wins a tie. */
export const bestFirst = (a: Standing, b: Standing): number =>
  a.grade - b.grade || a.unscored - b.unscored || b.merit - a.merit || newestFirst(a, b)

/** The same checkpoints in two orders. */
interface Shelf {
  readonly best: ReadonlyArray<Standing>
  readonly newest: ReadonlyArray<Standing>
}

export const shelfOf = (ranking: Ranking, stored: ReadonlyArray<Entry>): Shelf => {
  const all = stored.map((entry) => standingOf(ranking, entry))
  return { best: all.toSorted(bestFirst), newest: all.toSorted(newestFirst) }
}

/**
 * The checkpoints that may go. It never names `spared`, the latest snapshot, or the latest of the job's own saves. None
 * of a better grade than the latest goes.
 */
export const surplusOn = ({ best, newest }: Shelf, keep: number | undefined, spared?: string): ReadonlyArray<Entry> => {
  const [latest] = newest
  if (latest === undefined || keep === undefined) return []
  const otherKind = newest.find(({ entry }) => entry.snapshot !== latest.entry.snapshot)
  return best
    .slice(best.findIndex(({ grade }) => grade === latest.grade) + keep)
    .filter((one) => one !== latest && one !== otherKind && one.entry.name !== spared)
    .map(({ entry }) => entry)
}

export const surplusOf = (retention: Retention, stored: ReadonlyArray<Entry>): ReadonlyArray<Entry> =>
  surplusOn(shelfOf(retention, stored), retention.keep)
