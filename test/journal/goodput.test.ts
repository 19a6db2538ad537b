import { describe, expect, it } from "@effect/vitest"
import { Duration, FastCheck as fc } from "effect"
import { WorkerHealthCheckTimeoutError } from "../../src/errors/worker.js"
import { describeGoodput, goodputOf, rankHoursLost } from "../../src/layers/journal/goodput.js"
import { Timeline } from "../../src/layers/journal/timeline.js"
import type { JobEvent } from "../../src/services/Journal.js"
import { ended, failed, started, stopped, succeeded } from "./support.js"

/** Times are in seconds. */
const timelineOf = (...entries: Array<readonly [number, JobEvent]>) => {
  const timeline = new Timeline()
  for (const [at, event] of entries) timeline.apply({ ...event, at: at * 1000 })
  return timeline
}
const secondsOf = (timeline: Timeline, end?: number) =>
  Object.fromEntries(
    Object.entries(goodputOf(timeline, end).parts).flatMap(([phase, ms]) => (ms === 0 ? [] : [[phase, ms / 1000]]))
  )

const job: JobEvent = { _tag: "JobStarted", runId: "r" }
const ready = (attempt: number): JobEvent => ({ _tag: "AttemptReady", attempt })
const step = (attempt: number, step: number): JobEvent => ({ _tag: "Reported", attempt, rank: 0, step, metrics: {} })
const hang = (attempt: number): JobEvent => ({ _tag: "Notice", level: "warning", topic: "hang", message: "", attempt })
const diverged = (attempt: number): JobEvent => ({ _tag: "LossDiverged", attempt, rank: 0, summary: "NaN" })
const silent = (seconds: number) =>
  new WorkerHealthCheckTimeoutError({
    ranks: [1],
    check: "liveness",
    elapsed: Duration.seconds(seconds),
    timeout: Duration.seconds(seconds)
  })

describe("goodput", () => {
  it("gives each second of a hang and its recovery to one phase", () => {
    const timeline = timelineOf(
      [0, job],
      [1, started(0)],
      [5, ready(0)],
      [65, step(0, 60)],
      [95, failed(0, silent(30))],
      [97, ended(0)],
      [100, started(1)],
      [103, ready(1)],
      [104, step(1, 51)],
      // Step 60 was not stored, and lies between these two.
      [123, step(1, 70)],
      [153, succeeded(1)],
      [154, ended(1)]
    )
    expect(secondsOf(timeline)).toEqual({
      waiting: 4,
      starting: 7,
      training: 100,
      detecting: 30,
      tearingDown: 3,
      redoing: 10
    })
    expect(describeGoodput(goodputOf(timeline))).toBe(
      "goodput 65% of 2.6 min (detecting 30 s, redoing lost steps 10 s, starting 7 s, waiting 4 s, tearing down 3 s)"
    )
  })

  it("does not blame a crash for the quiet before it, unless a hang was warned of", () => {
    const crash = (...warning: Array<readonly [number, JobEvent]>) =>
      secondsOf(timelineOf([0, started(0)], [0, ready(0)], [10, step(0, 1)], ...warning, [100, failed(0)]))
    expect(crash()).toEqual({ training: 100 })
    expect(crash([70, hang(0)])).toEqual({ training: 10, detecting: 90 })
    expect(crash([70, hang(0)], [80, step(0, 2)])).toEqual({ training: 100 })
  })

  it("weighs training by the world size", () => {
    const goodput = goodputOf(
      timelineOf(
        [0, started(0, 8)],
        [0, ready(0)],
        [0, step(0, 0)],
        [3600, failed(0)],
        [3600, started(1, 2)],
        [3600, step(1, 1)],
        [7200, succeeded(1)]
      )
    )
    expect(describeGoodput(goodput)).toBe("goodput 63% of 2 h (fewer ranks 45 min)")
    expect(rankHoursLost(goodput)).toBe(6)
  })

  it("does not count the time after a divergence as training, unless the loss recovers", () => {
    const after = (...more: Array<readonly [number, JobEvent]>) =>
      secondsOf(timelineOf([0, started(0)], [0, ready(0)], [10, diverged(0)], ...more, [100, succeeded(0)]))
    expect(after()).toEqual({ training: 10, diverged: 90 })
    expect(after([20, { _tag: "LossRecovered", attempt: 0 }])).toEqual({ training: 100 })
  })

  it("does not count a standstill that lasted until the stop", () => {
    const timeline = timelineOf([0, started(0)], [0, ready(0)], [10, step(0, 1)], [100, stopped(0, "no rank moves")])
    expect(secondsOf(timeline)).toEqual({ training: 10, detecting: 90 })
  })

  it("says what it cannot know", () => {
    const mute = timelineOf([0, started(0)], [9, failed(0)], [10, ended(0)])
    expect(secondsOf(mute)).toEqual({ unknown: 9, tearingDown: 1 })
    expect(describeGoodput(goodputOf(mute))).toMatch(/^goodput unknown/)
    const killed = timelineOf([0, started(0)], [10, ready(0)], [50, job], [50, started(1)], [60, ready(1)])
    expect(secondsOf(killed, 100_000)).toEqual({ starting: 20, unknown: 40, training: 40 })
    expect(describeGoodput(goodputOf(killed, 100_000))).toMatch(/^goodput at most 40% .*lost steps unknown/)
  })

  it("adds up to the wall time for any events, in any order, under clocks that jump", () => {
    const event = fc.tuple(fc.nat(3), fc.nat(100)).chain(([n, value]) =>
      fc.constantFrom<JobEvent>(
        job,
        started(n),
        ready(n),
        step(n, value),
        hang(n),
        diverged(n),
        failed(n),
        failed(n, silent(value)),
        succeeded(n),
        ended(n),
        { _tag: "RankStarted", attempt: n, rank: 0, warm: false },
        {
          _tag: "Progress",
          attempt: n,
          ranks: [{ first: 0, last: 1, state: "running", step: value, age: value * 37 }]
        },
        { _tag: "JobEnded", status: "succeeded" }
      )
    )
    const entries = fc.array(fc.tuple(fc.integer({ min: -5, max: 60 }), event), {
      minLength: 1,
      maxLength: 60,
      size: "max"
    })
    fc.assert(
      fc.property(entries, fc.nat(10_000), (gaps, tail) => {
        let at = 1000
        const timeline = timelineOf(
          ...gaps.map(([gap, event]) => {
            at += gap
            return [at, event] as const
          })
        )
        const end = timeline.lastAt + tail
        const { parts, wall } = goodputOf(timeline, end)
        expect(wall).toBe(end - (1000 + (gaps[0]?.[0] ?? 0)) * 1000)
        expect(Object.values(parts).reduce((sum, part) => sum + part)).toBe(wall)
        expect(Math.min(...Object.values(parts))).toBeGreaterThanOrEqual(0)
      }),
      { seed: 9, numRuns: 300 }
    )
  })
})
