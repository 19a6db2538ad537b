import { formatDuration } from "../../../errors/format.js"
import { phaseNames } from "../../../layers/journal/goodput.js"
import type { JournalEntry } from "../../../services/Journal.js"
import type { Entry, Run } from "../run.js"
import { safeLine } from "../terminal.js"
import type { Lane, Mark, PageData } from "./data.js"
import { MemorySeries } from "./memorySeries.js"
import { Series } from "./series.js"

/** Limits that keep the page, and the memory that builds it, small for any run. */
export const limits = { charts: 48, verdicts: 200, warnings: 200, checkpoints: 2000, lanes: 17, markText: 300 }

/** Drops entries from the middle: it keeps the first tenth, where the trouble began, and the latest. */
const trim = <K, V>(kept: Map<K, V>, limit: number) => {
  let place = 0
  for (const key of kept.keys()) {
    if (kept.size <= limit) return
    if (place++ >= limit / 10) kept.delete(key)
  }
}

/** The timeline's rows. With many ranks, only those limits often blamed get their own, and the rest share rows. */
const lanesFor = ({ result: { attempts } }: Run): ReadonlyArray<Lane> => {
  const size = attempts.reduce((largest, { worldSize }) => Math.max(largest, worldSize), 0)
  if (size <= limits.lanes) return Array.from({ length: size }, (_, rank) => ({ first: rank, last: rank }))
  const blame = new Map<number, number>()
  for (const { failure } of attempts) {
    for (const rank of failure?.ranks ?? []) blame.set(rank, (blame.get(rank) ?? 0) + 1 / (failure?.ranks.length ?? 1))
  }
  const apart = [...blame].sort(([, a], [, b]) => b - a).slice(0, (limits.lanes - 1) / 2)
  const starts = [...new Set([0, ...apart.flatMap(([rank]) => [rank, rank + 1])])]
    .filter((rank) => rank < size)
    .sort((a, b) => a - b)
  return starts.map((first, index) => ({ first, last: (starts[index + 1] ?? size) - 1 }))
}

/** What the report needs of the journal, beyond the state of the run. */
export class Details {
  readonly verdicts = new Map<number, Entry<"AttemptDecided">>()
  readonly warnings = new Map<number, Entry<"Notice">>()
  readonly series = new Map<string, Series>()
  readonly count = { warnings: 0, checkpoints: 0 }
  chartsLeftOut = false
  private readonly steps = new Series()
  private readonly memory = new MemorySeries()
  private readonly decidedAt = new Map<number, number>()
  private checkpoints: Array<Entry<"CheckpointCommitted">> = []
  private checkpointStride = 1

  readonly apply = (entry: JournalEntry): void => {
    this.memory.apply(entry)
    if (entry._tag === "Reported") this.reported(entry)
    else if (entry._tag === "AttemptDecided" && !this.decidedAt.has(entry.attempt)) {
      this.decidedAt.set(entry.attempt, entry.at)
      trim(this.verdicts.set(entry.attempt, entry), limits.verdicts)
    } else if (entry._tag === "Notice" && entry.level === "warning") {
      trim(this.warnings.set(this.count.warnings++, entry), limits.warnings)
    } else if (entry._tag === "CheckpointSkipped" || entry._tag === "CheckpointSetAside") {
      const why =
        entry._tag === "CheckpointSkipped"
          ? `skipped: ${entry.reason}`
          : `set aside after ${entry.diverged ? "a divergence" : `${entry.failures} failures`}`
      const message = `the checkpoint of step ${entry.step} was ${why}`
      this.apply({ _tag: "Notice", level: "warning", topic: "checkpoint", message, at: entry.at })
    } else if (entry._tag === "CheckpointCommitted" && this.count.checkpoints++ % this.checkpointStride === 0) {
      if (this.checkpoints.push(entry) <= limits.checkpoints) return
      this.checkpoints = this.checkpoints.filter((_, index) => index % 2 === 0)
      this.checkpointStride *= 2
    }
  }

  pageData(run: Run): PageData {
    const origin = run.stretches[0]?.from ?? run.lastEventAt
    const since = (at: number) => (at - origin) / 1000
    const mark = (
      kind: Mark["kind"],
      at: number,
      text: string,
      ranks: ReadonlyArray<number> = [],
      link?: string
    ): Mark => ({
      kind,
      at: since(at),
      text: safeLine(text, limits.markText),
      ranks,
      link
    })
    const sizes = new Map(run.result.attempts.map(({ attempt, worldSize }) => [attempt, worldSize]))
    const faults = run.result.attempts.flatMap(({ attempt, endedAt, failure, startedAt }) => {
      const at = this.decidedAt.get(attempt) ?? Date.parse(endedAt ?? startedAt)
      return failure
        ? [mark("fault", at, `Attempt ${attempt}: ${failure.message}`, failure.ranks, `attempt-${attempt}`)]
        : []
    })
    const charts = [...this.series].map(([name, series]) => series.chart(safeLine(name, 100), origin))
    const own = [this.memory.chart(origin), this.steps.chart("step", origin)]
    return {
      origin,
      length: run.goodput.wall / 1000,
      lanes: lanesFor(run),
      bands: run.stretches.map(({ attempt, from, phase, to }) => ({
        attempt,
        phase,
        from: since(from),
        to: since(to),
        name: `${phaseNames[phase]}, ${formatDuration(to - from)}`,
        worldSize: sizes.get(attempt ?? -1) ?? 0
      })),
      marks: [
        ...this.checkpoints.map(({ at, millis, step }) =>
          mark("checkpoint", at, `Checkpoint of step ${step}, saved in ${formatDuration(millis)}`)
        ),
        ...[...this.warnings].map(([n, { at, message, ranks }]) => mark("warning", at, message, ranks, `warning-${n}`)),
        ...faults
      ],
      charts: [...charts, ...own.filter(({ at }) => at.length > 0)]
    }
  }

  private reported({ at, attempt, metrics, step }: Entry<"Reported">): void {
    if (step !== undefined) this.steps.add(attempt, at, step, step)
    for (const [name, value] of Object.entries(metrics)) {
      if (!this.series.has(name) && this.series.size < limits.charts) this.series.set(name, new Series())
      const series = this.series.get(name)
      if (series === undefined) this.chartsLeftOut = true
      else series.add(attempt, at, step, value)
    }
  }
}
