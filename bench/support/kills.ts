import type { Job } from "./process.js"

/** What a worker prints after its first step, as `stepped JSON`. Times are in milliseconds since the epoch. */
export type Stepped<Stage extends string = never> = Readonly<Record<Stage | "rank" | "pid" | "step", number>>

/** Waits until each of the ranks of the nth attempt has made its first step. */
export const firstSteps = <Stage extends string = never>(job: Job, ranks: number, n: number) =>
  job.until((output) => {
    const all = [...output.matchAll(/stepped (\{.*\})\n/g)].map((match): Stepped<Stage> => JSON.parse(match[1] ?? ""))
    return all.length >= (n + 1) * ranks && all.slice(n * ranks, (n + 1) * ranks)
  })

/** Sends rank 1 each signal, after a pause. It gives the time of each kill, and of the last rank's first step after it. */
export const kills = async <Stage extends string = never>(
  job: Job,
  ranks: number,
  signals: ReadonlyArray<NodeJS.Signals>,
  pause: () => Promise<unknown>
) => {
  const recoveries: Array<{ readonly kill: number; readonly ranks: ReadonlyArray<Stepped<Stage>> }> = []
  let running = await firstSteps<Stage>(job, ranks, 0)
  for (const [run, signal] of signals.entries()) {
    await pause()
    const victim = running.find(({ rank }) => rank === 1)
    if (victim === undefined) throw new Error(`rank 1 made no step:\n${job.output()}`)
    const kill = Date.now()
    process.kill(victim.pid, signal)
    running = await firstSteps<Stage>(job, ranks, run + 1)
    recoveries.push({ kill, ranks: running })
  }
  const times = recoveries.map(({ kill, ranks }) => Math.max(...ranks.map(({ step }) => step)) - kill)
  return { recoveries, times, pids: running.map(({ pid }) => pid) }
}
