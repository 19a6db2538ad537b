/* How many steps go between two snapshots. Times are in milliseconds. */

/** What one snapshot cost the slowest rank, and how long the steps before it took. */
export interface Sample {
  readonly cost: number
  readonly stepTime: number
}

export interface Pace {
  readonly samples: ReadonlyArray<Sample>
  readonly interval: number
}

export const firstPace: Pace = { samples: [], interval: 1 }

const remembered = 5

/** Ranks cannot measure all that a copy takes from them, such as their caches and the memory's bandwidth. */
const aim = 2 / 3

/** One slow copy must not put the next snapshot off for long. */
const mostGrowth = 8

const median = (values: ReadonlyArray<number>) => values.toSorted((a, b) => a - b)[(values.length - 1) >> 1] ?? 0

const stepTimeOf = ({ samples }: Pick<Pace, "samples">) => Math.max(0.001, median(samples.map((it) => it.stepTime)))

export const withSample = (pace: Pace, sample: Sample, overhead: number): Pace => {
  const samples = [...pace.samples, sample].slice(-remembered)
  const affordable = Math.ceil(median(samples.map(({ cost }) => cost)) / (aim * overhead * stepTimeOf({ samples })))
  return { samples, interval: Math.max(1, Math.min(affordable, mostGrowth * pace.interval)) }
}

/** The pace's interval, unless that would last more than `longest`. */
export const intervalOf = (pace: Pace, longest: number): number =>
  Math.max(1, Math.min(pace.interval, Math.floor(longest / stepTimeOf(pace))))
