/** Further sets of metric names share one place. */
const maxKinds = 16

/** Reports that wait. Of those with the same metric names it keeps the newest, so a rare evaluation is not lost. */
export class NewestReports<Report> {
  private readonly kinds = new Map<string, Report>()

  get size(): number {
    return this.kinds.size
  }

  add(names: ReadonlyArray<string>, report: Report): void {
    const own = names.join("\0")
    const kind = this.kinds.size < maxKinds || this.kinds.has(own) ? own : "\0"
    this.kinds.delete(kind)
    this.kinds.set(kind, report)
  }

  /** From the oldest to the newest. */
  takeAll(): ReadonlyArray<Report> {
    const reports = [...this.kinds.values()]
    this.kinds.clear()
    return reports
  }
}

/** The messages that no report is left behind by, since the attempt may end with them. Any other overtakes reports. */
export const lastWords: ReadonlySet<unknown> = new Set(["Fail", "Raised", "Done", "Exiting", "Stopping"])
