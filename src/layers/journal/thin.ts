import type { JournalEntry } from "../../services/Journal.js"

type Reported = Extract<JournalEntry, { _tag: "Reported" }>

const burst = 2000
const perSecond = 2
const maxKinds = 16

interface Kind {
  tokens: number
  at: number
  /** The lowest rank that sends this kind in the current attempt. */
  rank: number
  skipped: Reported | undefined
}

/**
 * Bounds the rate of stored reports. Each set of metric names has its own allowance, so a rare evaluation is not
 * crowded out by every step's loss. Once half is spent, the rest goes to one rank, so that its curve has fewer gaps.
 */
export class ReportThinner {
  private readonly kinds = new Map<string, Kind>()

  admits(report: Reported): boolean {
    const names = Object.keys(report.metrics).join("\0")
    const key = this.kinds.size < maxKinds || this.kinds.has(names) ? names : "\0"
    const kind = this.kinds.get(key) ?? { tokens: burst, at: report.at, rank: report.rank, skipped: undefined }
    this.kinds.set(key, kind)
    kind.tokens = Math.min(burst, kind.tokens + (Math.max(0, report.at - kind.at) / 1000) * perSecond)
    kind.at = report.at
    kind.rank = Math.min(kind.rank, report.rank)
    const chosen = report.rank === kind.rank
    const admitted = kind.tokens >= (chosen ? 1 : burst / 2)
    if (admitted) kind.tokens -= 1
    if (chosen) kind.skipped = admitted ? undefined : report
    return admitted
  }

  /** The attempt is over: gives the last report of each kind, where it was skipped. */
  drain(): ReadonlyArray<Reported> {
    const last = [...this.kinds.values()].flatMap((kind) => kind.skipped ?? [])
    for (const kind of this.kinds.values()) Object.assign(kind, { rank: Infinity, skipped: undefined })
    return last.sort((a, b) => a.at - b.at)
  }
}
