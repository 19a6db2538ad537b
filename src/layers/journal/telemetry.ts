import * as Effect from "effect/Effect"
import * as FiberRef from "effect/FiberRef"
import * as Metric from "effect/Metric"
import * as MetricBoundaries from "effect/MetricBoundaries"
import * as MetricKey from "effect/MetricKey"
import type { JournalEntry } from "../../services/Journal.js"
import { goodputOf, goodputRatio } from "./goodput.js"
import { mirrored } from "./metricMirror.js"
import { phases, Timeline } from "./timeline.js"

const counter = (name: string, description: string) =>
  mirrored(MetricKey.counter(`regroup_${name}_total`, { description, incremental: true }))
const gauge = (name: string, description: string) => mirrored(MetricKey.gauge(`regroup_${name}`, { description }))
const seconds = MetricBoundaries.fromIterable([0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900])
const histogram = (name: string, description: string) =>
  mirrored(MetricKey.histogram(`regroup_${name}_seconds`, seconds, description))

const metrics = {
  attempts: counter("attempts", "Attempts started."),
  restarts: counter("restarts", "Attempts that were followed by another."),
  failures: counter("failures", "Failed attempts, by the tag of their root cause."),
  warnings: counter("warnings", "Warnings, by topic."),
  checkpoints: counter("checkpoints", "Checkpoints committed."),
  attempt: gauge("attempt", "The number of the latest attempt."),
  worldSize: gauge("world_size", "Ranks in the latest attempt."),
  step: gauge("step", "The step reported last."),
  reported: gauge("reported", "The value that a worker reported last, by name."),
  memory: gauge("rank_memory_bytes", "The resident memory of the largest process of a rank."),
  progressAt: gauge("last_progress_timestamp_seconds", "When a rank last reported or entered a collective."),
  checkpointStep: gauge("checkpoint_step", "The step of the checkpoint committed last."),
  straggling: gauge("straggler_wait_ratio", "The share of their time that the ranks wait for the worst straggler."),
  phase: gauge("phase_seconds", "Where the job's time has gone, by phase."),
  goodput: gauge("goodput_ratio", "The share of the job's time that went into training, weighed by world size."),
  diverged: gauge("loss_diverged", "1 while a reported loss stays not finite."),
  recovery: histogram("recovery", "From a failed attempt's verdict until the ranks are ready again."),
  saving: histogram("checkpoint", "From the first writer's entry into a checkpoint until its commit.")
}

/** Workers choose the names, and each name is a time series for ever. */
const maxReportedNames = 100
const maxNameLength = 200
const maxMeasuredRanks = 1024
/** A span is held in memory until it ends, and an attempt can last for weeks. */
const maxSpanEvents = 128

type Attributes = Record<string, string | number>

const spanAttributes = (entry: JournalEntry): Attributes | undefined => {
  switch (entry._tag) {
    case "AttemptReady":
      return {}
    case "CheckpointCommitted":
    case "CheckpointResumed":
    case "SnapshotResumed":
      return { step: entry.step }
    case "Notice":
      return { topic: entry.topic, message: entry.message }
    case "AttemptDecided": {
      const { outcome } = entry.verdict
      if (outcome._tag !== "Failed") return { outcome: outcome._tag }
      const { _tag, message, ranks } = outcome.error
      return { outcome: outcome._tag, "error.type": _tag, message, ranks: ranks.join(",") }
    }
    default:
      return undefined
  }
}

const Measured = FiberRef.unsafeMake<{ done: boolean } | undefined>(undefined)

/** Tells `unlessMeasured` that the event which is being recorded has been counted. */
export const markMeasured: Effect.Effect<void> = Effect.map(FiberRef.get(Measured), (measured) => {
  if (measured !== undefined) measured.done = true
})

/** Regroup's own journals count their events, and an application's may pass its events on to one of them. */
export const unlessMeasured = (record: Effect.Effect<void>, measure: () => Effect.Effect<void>): Effect.Effect<void> =>
  Effect.suspend(() => {
    const measured = { done: false }
    return Effect.flatMap(Effect.locally(record, Measured, measured), () => (measured.done ? Effect.void : measure()))
  })

/**
 * Turns one job's entries into Effect's own metrics, and into events of the current span. It runs on the fiber that
 * records, so an application's metric tags and tracer apply.
 */
export const makeTelemetry = (): ((entry: JournalEntry) => Effect.Effect<void>) => {
  const timeline = new Timeline()
  const byName = new Map<string, typeof metrics.reported>()
  let failedAt: number | undefined
  let spanEvents = 0
  let phasesAt = -Infinity
  let measuredRanks = 0

  const setMemory = (rank: number, bytes: number) => Metric.set(Metric.tagged(metrics.memory, "rank", `${rank}`), bytes)

  const reported = (name: string, value: number) => {
    if (!byName.has(name) && byName.size < maxReportedNames && name.length <= maxNameLength) {
      byName.set(name, Metric.tagged(metrics.reported, "name", name))
    }
    const metric = byName.get(name)
    return metric === undefined ? [] : [Metric.set(metric, value)]
  }

  const setPhases = (at: number) => {
    phasesAt = at
    const goodput = goodputOf(timeline)
    return [
      ...phases.map((phase) => Metric.set(Metric.tagged(metrics.phase, "phase", phase), goodput.parts[phase] / 1000)),
      Metric.set(metrics.goodput, goodputRatio(goodput) ?? Number.NaN)
    ]
  }

  const updates = (entry: JournalEntry): ReadonlyArray<Effect.Effect<void>> => {
    const { at } = entry
    switch (entry._tag) {
      case "JobStarted":
        // A rate needs the zero that came before the first increase.
        return [metrics.attempts, metrics.restarts, metrics.checkpoints].map((each) => Metric.incrementBy(each, 0))
      case "AttemptStarted":
        spanEvents = 0
        return [
          Metric.increment(metrics.attempts),
          Metric.set(metrics.attempt, entry.attempt),
          Metric.set(metrics.worldSize, entry.worldSize),
          Metric.set(metrics.straggling, 0),
          Metric.set(metrics.diverged, 0),
          // A series cannot be removed, and its rank may not be in this attempt.
          ...Array.from({ length: measuredRanks }, (_, rank) => setMemory(rank, 0))
        ]
      case "AttemptReady": {
        const since = failedAt
        failedAt = undefined
        return since === undefined ? [] : [Metric.update(metrics.recovery, (at - since) / 1000)]
      }
      case "Reported":
        return [
          Metric.set(metrics.progressAt, at / 1000),
          ...(entry.step === undefined ? [] : [Metric.set(metrics.step, entry.step)]),
          ...Object.entries(entry.metrics).flatMap(([name, value]) => reported(name, value))
        ]
      case "Progress": {
        const age = Math.min(...entry.ranks.map((row) => row.age ?? Infinity))
        const moved = Number.isFinite(age) ? [Metric.set(metrics.progressAt, (at - age) / 1000)] : []
        return at - phasesAt < 1000 ? moved : [...moved, ...setPhases(at)]
      }
      case "Memory":
        measuredRanks = Math.min(maxMeasuredRanks, entry.megabytes.length)
        return entry.megabytes
          .slice(0, measuredRanks)
          .flatMap((size, rank) => (size === null ? [] : setMemory(rank, size * 1e6)))
      case "LossDiverged":
      case "LossRecovered":
        return [Metric.set(metrics.diverged, Number(entry._tag === "LossDiverged"))]
      case "Stragglers":
        return [Metric.set(metrics.straggling, entry.stragglers[0]?.share ?? 0)]
      case "CheckpointCommitted":
        return [
          Metric.increment(metrics.checkpoints),
          Metric.set(metrics.checkpointStep, entry.step),
          Metric.update(metrics.saving, entry.millis / 1000)
        ]
      case "Notice":
        return entry.level === "warning"
          ? [Metric.increment(Metric.tagged(metrics.warnings, "topic", entry.topic))]
          : []
      case "AttemptDecided": {
        const { outcome, restartAfter } = entry.verdict
        const restart = restartAfter === null ? [] : [Metric.increment(metrics.restarts)]
        if (outcome._tag !== "Failed") return restart
        failedAt ??= at
        return [...restart, Metric.increment(Metric.tagged(metrics.failures, "error", outcome.error._tag))]
      }
      case "JobEnded":
        return setPhases(at)
      default:
        return []
    }
  }

  const traced = (entry: JournalEntry): ReadonlyArray<Effect.Effect<void>> => {
    const attributes = spanAttributes(entry)
    if (attributes === undefined || (spanEvents++ >= maxSpanEvents && entry._tag !== "AttemptDecided")) return []
    const nanos = BigInt(Math.round(entry.at)) * 1_000_000n
    return [Effect.ignore(Effect.map(Effect.currentSpan, (span) => span.event(entry._tag, nanos, attributes)))]
  }

  return (entry) => {
    timeline.apply(entry)
    const effects = [...updates(entry), ...traced(entry)]
    return effects.length === 0 ? Effect.void : effects.reduce((all, next) => Effect.zipRight(all, next))
  }
}
