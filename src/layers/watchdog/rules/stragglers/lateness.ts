/** A rank that the others keep waiting for, and the share of their time that this takes. */
export interface Straggler {
  readonly rank: number
  readonly share: number
}

/** A rank is named from this share on, and stays named down to the second. */
const nameShare = 0.15
const clearShare = 0.1
/** Standard errors between its mean lateness and none. It is high because a long job takes this test all night. */
const confidence = 8
const minSamples = 10
/** With this many samples, all are given half their weight, so that the past fades. */
const memory = 128
const maxNamed = 8

/** How far each value lies above the median of the others. */
export const aboveTheOthers = (values: ReadonlyArray<number>): ReadonlyArray<number> => {
  const sorted = values.toSorted((a, b) => a - b)
  const others = sorted.length - 1
  const without = (value: number, index: number) => {
    const candidate = sorted[index] ?? value
    return candidate < value ? candidate : (sorted[index + 1] ?? value)
  }
  return values.map((value) => value - (without(value, (others - 1) >> 1) + without(value, others >> 1)) / 2)
}

/**
 * Weighs the evidence that a rank is late by habit. Being early counts against being late, so noise cancels out, and
 * one long pause is one sample, however long.
 */
export class LatenessLedger {
  private readonly accounts = new Map<
    number,
    { count: number; sum: number; squares: number; span: number; named: boolean }
  >()

  /** In a stretch of `span` milliseconds the rank was `late` by this many in all; negative if it was early. */
  add(rank: number, late: number, span: number): void {
    const account = this.accounts.get(rank) ?? { count: 0, sum: 0, squares: 0, span: 0, named: false }
    this.accounts.set(rank, account)
    const kept = account.count >= memory ? 0.5 : 1
    account.count = account.count * kept + 1
    account.sum = account.sum * kept + late
    account.squares = account.squares * kept + late * late
    account.span = account.span * kept + span
    const mean = account.sum / account.count
    const variance = Math.max(0, account.squares - account.sum * mean) / (account.count - 1)
    const sure = account.count >= minSamples && mean > confidence * Math.sqrt(variance / account.count)
    account.named = account.sum / account.span >= (account.named ? clearShare : sure ? nameShare : Infinity)
  }

  /** The worst first. */
  get stragglers(): ReadonlyArray<Straggler> {
    const named: Array<Straggler> = []
    for (const [rank, account] of this.accounts) {
      if (account.named) named.push({ rank, share: Math.min(1, Number((account.sum / account.span).toFixed(2))) })
    }
    return named.sort((a, b) => b.share - a.share).slice(0, maxNamed)
  }
}
