/** One line of a benchmark's table. */
export interface Row {
  readonly label: string
  /** One for each run. The table shows their median and range. */
  readonly samples: ReadonlyArray<number>
  readonly unit: string
  /** The label of the row to compare with: the peer, or the same work at another size. */
  readonly versus?: string
  /** The goal, in words. */
  readonly target?: string
}

/** The default export of a `*.bench.ts` file. */
export interface Benchmark {
  readonly title: string
  /** The default number of runs. Keep it low: the whole set should take a few minutes. */
  readonly runs: number
  /** `folder` is empty, and is removed afterwards. */
  readonly run: (context: { readonly runs: number; readonly folder: string }) => Promise<ReadonlyArray<Row>>
}

export const median = (samples: ReadonlyArray<number>): number => {
  const sorted = samples.toSorted((a, b) => a - b)
  const at = (index: number) => sorted[index] ?? Number.NaN
  return (at(Math.floor((sorted.length - 1) / 2)) + at(Math.floor(sorted.length / 2))) / 2
}

/** Runs the contenders in turn, `runs` times over, so that a drift in the machine's speed reaches all alike. */
export const alternate = async <Name extends string, A>(
  runs: number,
  contenders: Record<Name, (run: number) => Promise<A>>
): Promise<Record<Name, Array<A>>> => {
  const results = {} as Record<Name, Array<A>>
  for (let run = 0; run < runs; run++) {
    for (const name in contenders) results[name] = [...(results[name] ?? []), await contenders[name](run)]
  }
  return results
}

/** How long `work` takes, in milliseconds. */
export const timed = async (work: () => Promise<unknown>): Promise<number> => {
  const began = performance.now()
  await work()
  return performance.now() - began
}
