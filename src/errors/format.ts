import * as Duration from "effect/Duration"

/** Folds ranks into ranges: `0-1, 3`. */
export const formatRanges = (ranks: Iterable<number>): string => {
  const runs: Array<{ first: number; last: number }> = []
  for (const rank of [...new Set(ranks)].sort((a, b) => a - b)) {
    const run = runs.at(-1)
    if (run?.last === rank - 1) run.last = rank
    else runs.push({ first: rank, last: rank })
  }
  return runs.map(({ first, last }) => (first === last ? `${first}` : `${first}-${last}`)).join(", ")
}

/** `rank 2`, or `ranks 0-1, 3`. */
export const formatRanks = (ranks: ReadonlyArray<number>): string =>
  ranks.length === 0 ? "no rank" : `${ranks.length === 1 ? "rank" : "ranks"} ${formatRanges(ranks)}`

/** The ranks with the verb that agrees with them: `rank 2 has`, `ranks 0-1 have`. */
export const ranksThat = (ranks: ReadonlyArray<number>, singular: string, plural: string): string =>
  `${formatRanks(ranks)} ${ranks.length > 1 ? plural : singular}`

/** `250 ms`, `1.5 s`, `60 s`, `15 min`, `2.5 h`. */
export const formatDuration = (duration: Duration.DurationInput): string => {
  const millis = Duration.toMillis(duration)
  const rounded = (value: number) => Number(value.toFixed(value < 10 ? 1 : 0))
  if (millis < 1000) return `${Math.round(millis)} ms`
  if (millis < 120_000) return `${rounded(millis / 1000)} s`
  if (millis < 7_200_000) return `${rounded(millis / 60_000)} min`
  return `${rounded(millis / 3_600_000)} h`
}

/** `0.4%`, `85%`, `99.7%`: near either end the tenths matter, and a part is never shown as none or all. */
export const formatPercent = (share: number): string => {
  if (share > 0 && share < 0.0005) return "<0.1%"
  const percent = share < 1 ? Math.min(99.9, share * 100) : share * 100
  return `${Number(percent.toFixed(share < 0.1 || share > 0.99 ? 1 : 0))}%`
}

/** The closing sentence of every timeout: the setting to change, and its value. */
export const formatLimit = (setting: string, timeout: Duration.DurationInput): string =>
  `The limit is ${formatDuration(timeout)}: see ${setting}.`

/** `850 MB`, `1.2 GB`, `40 GB`. */
export const formatMegabytes = (megabytes: number): string =>
  megabytes < 999.5
    ? `${Math.round(megabytes)} MB`
    : `${Number((megabytes / 1000).toFixed(megabytes < 10_000 ? 1 : 0))} GB`

/** `1 rank`, `2 ranks`. */
export const plural = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? "" : "s"}`

export const adviseExcluding = (host: string): string =>
  `Exclude ${host} from later jobs, as with sbatch --exclude=${host}.`

export const describeResize = (before: number, now: number): string =>
  `the world size has changed from ${before} to ${now}, and so has the global batch size, unless the script makes up for it`
