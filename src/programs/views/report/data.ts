import type { Stretch } from "../../../layers/journal/timeline.js"

/* What the report's script is given to draw. Times are seconds since the run began. */

/** One line of the timeline: the ranks `first` to `last`. */
export interface Lane {
  readonly first: number
  readonly last: number
}

export interface Band extends Stretch {
  readonly name: string
  /** How many ranks took part; none between attempts. */
  readonly worldSize: number
}

export interface Mark {
  readonly kind: "fault" | "checkpoint" | "warning"
  readonly at: number
  readonly ranks: ReadonlyArray<number>
  readonly text: string
  /** The id of the element that says more. */
  readonly link?: string | undefined
}

/** Columns of equal length. A null is a gap: between attempts, or for a value that is not finite. */
export interface Chart {
  readonly name: string
  readonly at: Array<number>
  readonly mean: Array<number | null>
  readonly low: Array<number | null>
  readonly high: Array<number | null>
  readonly step: Array<number | null>
  /** 1 for a point that covers a value which is not finite, and else 0. */
  readonly notFinite: Array<number>
  /** Whether its scale begins at 0. */
  readonly fromZero?: boolean
}

export interface PageData {
  /** Milliseconds since the epoch. */
  readonly origin: number
  readonly length: number
  readonly lanes: ReadonlyArray<Lane>
  readonly bands: ReadonlyArray<Band>
  readonly marks: ReadonlyArray<Mark>
  readonly charts: ReadonlyArray<Chart>
}
