import type { Chart } from "./data.js"

interface Bucket {
  readonly attempt: number
  at: number
  step: number | undefined
  /** How many steps the bucket covers. `count` is how many finite values it has. */
  steps: number
  count: number
  sum: number
  low: number
  high: number
  notFinite: boolean
}

const maxBuckets = 1200
/** Ranks report a step at slightly different times, so its bucket may be a few back. */
const lookBack = 4

const joined = (a: Bucket, b: Bucket): Bucket => ({
  ...b,
  steps: a.steps + b.steps,
  count: a.count + b.count,
  sum: a.sum + b.sum,
  low: Math.min(a.low, b.low),
  high: Math.max(a.high, b.high),
  notFinite: a.notFinite || b.notFinite
})

const halved = (buckets: ReadonlyArray<Bucket>, fits: (a: Bucket, b: Bucket) => boolean) => {
  const fewer: Array<Bucket> = []
  let single: Bucket | undefined
  for (const bucket of buckets) {
    if (single !== undefined && fits(single, bucket)) {
      fewer[fewer.length - 1] = joined(single, bucket)
      single = undefined
    } else {
      fewer.push(bucket)
      single = bucket
    }
  }
  return fewer
}

const short = (value: number) => Number(Number.isInteger(value) ? value : value.toPrecision(6))

/** A metric over time, in bounded memory. Each point keeps its lowest and highest value, so no spike is averaged away. */
export class Series {
  private buckets: Array<Bucket> = []
  private stride = 1
  notFinite = 0

  add(attempt: number, at: number, step: number | undefined, value: number): void {
    this.put(this.bucketFor(attempt, at, step), value)
  }

  /** All ranks' values at one moment. They make a point of their own, also while the step stays the same. */
  addAll(attempt: number, at: number, step: number | undefined, values: ReadonlyArray<number>): void {
    const bucket = Object.assign(this.bucketFor(attempt, at, undefined), { step })
    for (const value of values) this.put(bucket, value)
  }

  private put(bucket: Bucket, value: number): void {
    if (!Number.isFinite(value)) {
      this.notFinite++
      bucket.notFinite = true
      return
    }
    bucket.count++
    bucket.sum += value
    bucket.low = Math.min(bucket.low, value)
    bucket.high = Math.max(bucket.high, value)
  }

  chart(name: string, origin: number): Chart {
    const chart: Chart = { name, at: [], mean: [], low: [], high: [], step: [], notFinite: [] }
    const put = (at: number, bucket?: Bucket) => {
      const some = bucket?.count ? bucket : undefined
      // The chart needs times that rise, whatever the clocks did.
      chart.at.push(Math.max((at - origin) / 1000, chart.at.at(-1) ?? 0))
      chart.mean.push(some ? short(Math.min(some.high, Math.max(some.low, some.sum / some.count))) : null)
      chart.low.push(some ? short(some.low) : null)
      chart.high.push(some ? short(some.high) : null)
      chart.step.push(bucket?.step ?? null)
      chart.notFinite.push(bucket?.notFinite ? 1 : 0)
    }
    this.buckets.forEach((bucket, index) => {
      const previous = this.buckets[index - 1]
      if (previous !== undefined && previous.attempt !== bucket.attempt) put(Math.round((previous.at + bucket.at) / 2))
      put(bucket.at, bucket)
    })
    return chart
  }

  private bucketFor(attempt: number, at: number, step: number | undefined): Bucket {
    for (let back = 1; step !== undefined && back <= lookBack; back++) {
      const recent = this.buckets.at(-back)
      if (recent?.attempt === attempt && recent.step === step) return recent
    }
    const last = this.buckets.at(-1)
    if (last?.attempt === attempt && last.steps < this.stride)
      return Object.assign(last, { at, step, steps: last.steps + 1 })
    if (this.buckets.length >= maxBuckets) {
      const within = halved(this.buckets, (a, b) => a.attempt === b.attempt)
      this.buckets = within.length < maxBuckets * 0.8 ? within : halved(within, () => true)
      this.stride *= 2
    }
    const bucket = { attempt, at, step, steps: 1, count: 0, sum: 0, low: Infinity, high: -Infinity, notFinite: false }
    this.buckets.push(bucket)
    return bucket
  }
}
