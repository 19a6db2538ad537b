import type { JournalEntry } from "../../../services/Journal.js"
import type { Entry } from "../run.js"
import type { Chart } from "./data.js"
import { Series } from "./series.js"

/** A reading that has not changed is drawn again this often. */
const repeatMillis = 30_000

/** The ranks' memory. The journal has only its changes, so each reading is drawn on until the next, or the verdict. */
export class MemorySeries {
  private readonly series = new Series()
  private reading: Entry<"Memory"> | undefined
  private step: number | undefined
  private drawnAt = 0

  apply(entry: JournalEntry): void {
    if (entry._tag === "AttemptStarted") [this.reading, this.step] = [undefined, undefined]
    if (entry._tag === "Reported") this.step = entry.step ?? this.step
    if (entry._tag === "Memory") this.reading = entry
    const { reading } = this
    if (reading === undefined || !("attempt" in entry) || entry.attempt !== reading.attempt) return
    const isLast = entry._tag === "AttemptDecided"
    if (entry !== reading && !isLast && entry.at - this.drawnAt < repeatMillis) return
    const sizes = reading.megabytes.filter((size) => size !== null)
    this.series.addAll(reading.attempt, entry.at, this.step, sizes)
    this.drawnAt = entry.at
    if (isLast) this.reading = undefined
  }

  chart(origin: number): Chart {
    return { ...this.series.chart("memory, MB", origin), fromZero: true }
  }
}
