import { expect, it } from "@effect/vitest"
import { Effect, Metric, Option, Tracer } from "effect"
import { Collective, launch, Monitor } from "effect-regroup"
import { makeTelemetry } from "../../src/layers/journal/telemetry.js"
import { renderPrometheus } from "../../src/programs/views/prometheus.js"
import type { JobEvent } from "../../src/services/Journal.js"
import { failed, started } from "../journal/support.js"

const worker = Effect.gen(function* () {
  const group = yield* Collective
  const names = Array.from({ length: 150 }, (_, n) => [`m${n}`, n])
  yield* (yield* Monitor).report({ loss: 0.25, ...Object.fromEntries(names) }, { step: 7 })
  yield* group.barrier
  if (group.attempt === 0 && group.rank === 1) return yield* Effect.fail("bad batch")
  yield* group.barrier
})

it.live("gives an application's exporter the job's metrics, under its own tags, and a span for each attempt", () =>
  Effect.gen(function* () {
    const native = yield* Effect.tracer
    const spans: Array<Tracer.Span> = []
    const tracer = Tracer.make({
      context: native.context,
      span: (...args) => {
        const span = native.span(...args)
        spans.push(span)
        return span
      }
    })
    yield* launch(worker, { worldSize: 2, restart: 1 }).pipe(
      Effect.tagMetrics("job", "mine"),
      Effect.withTracer(tracer)
    )

    const text = renderPrometheus(yield* Metric.snapshot)
    for (const line of [
      'regroup_attempts_total{job="mine"} 2',
      'regroup_restarts_total{job="mine"} 1',
      'regroup_failures_total{error="UserExceptionWithTraceback",job="mine"} 1',
      'regroup_recovery_seconds_count{job="mine"} 1',
      'regroup_step{job="mine"} 7',
      'regroup_reported{job="mine",name="loss"} 0.25'
    ]) {
      expect(text.split("\n")).toContain(line)
    }
    expect(text.match(/^regroup_reported\{/gm)).toHaveLength(100)

    const attempts = spans.filter(({ name }) => name === "regroup.attempt")
    expect(attempts.map(({ attributes }) => attributes.get("outcome"))).toEqual(["Failed", "Succeeded"])
    expect(attempts[0]).toMatchObject({
      events: expect.arrayContaining([
        [
          "AttemptDecided",
          expect.any(BigInt),
          expect.objectContaining({ "error.type": "UserExceptionWithTraceback", ranks: "1" })
        ]
      ])
    })
    const children = spans.filter(({ parent }) => Option.getOrUndefined(parent) === attempts[0])
    expect(children.map(({ name }) => name)).toEqual(
      expect.arrayContaining(["regroup.join", "regroup.start", "regroup.stop"])
    )
  })
)

it.effect("has each rank's memory and a divergence while they last, and goodput by world size", () =>
  Effect.gen(function* () {
    const measure = makeTelemetry()
    const linesAfter = (at: number, ...events: Array<JobEvent>) =>
      Effect.forEach(events, (event) => measure({ ...event, at })).pipe(
        Effect.tagMetrics("job", "night"),
        Effect.andThen(Metric.snapshot),
        Effect.map((snapshot) =>
          renderPrometheus(snapshot)
            .replace(/job="night",?/g, "")
            .split("\n")
        )
      )
    yield* linesAfter(0, started(0), { _tag: "AttemptReady", attempt: 0 })
    const first = yield* linesAfter(
      1000,
      { _tag: "Memory", attempt: 0, megabytes: [100, 200] },
      { _tag: "LossDiverged", attempt: 0, rank: 0, summary: "NaN" }
    )
    expect(first).toEqual(
      expect.arrayContaining(['regroup_rank_memory_bytes{rank="1"} 200000000', "regroup_loss_diverged{} 1"])
    )
    yield* linesAfter(1000, failed(0), started(1, 1), { _tag: "AttemptReady", attempt: 1 })
    expect(yield* linesAfter(2000, { _tag: "JobEnded", status: "succeeded" })).toEqual(
      expect.arrayContaining([
        'regroup_rank_memory_bytes{rank="1"} 0',
        "regroup_loss_diverged{} 0",
        "regroup_goodput_ratio{} 0.75"
      ])
    )
  })
)
