import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"
import type { RunFolderError } from "../../errors/runFolder.js"
import { liveAgents } from "../../layers/journal/agents.js"
import { type Goodput, goodputOf } from "../../layers/journal/goodput.js"
import { openJournal } from "../../layers/journal/read.js"
import { type RunResult, readResult } from "../../layers/journal/result.js"
import { ResultBuilder } from "../../layers/journal/resultBuilder.js"
import { refusal } from "../../layers/journal/runFolder.js"
import { type Phase, type Stretch, Timeline } from "../../layers/journal/timeline.js"
import type { JournalEntry } from "../../services/Journal.js"

export type Entry<Tag extends JournalEntry["_tag"]> = Extract<JournalEntry, { _tag: Tag }>

/** The latest journal entries of each kind that `status` and `report` show. */
interface Latest {
  started?: Entry<"AttemptStarted">
  progress?: Entry<"Progress"> | undefined
  checkpoint?: Entry<"CheckpointCommitted" | "CheckpointResumed"> | undefined
  memory?: Entry<"Memory"> | undefined
  stragglers?: Entry<"Stragglers"> | undefined
  /** Each rank's latest process. */
  readonly pids: Map<number, number | undefined>
  /** The last value of each metric, from whichever rank and attempt. */
  readonly metrics: Map<string, { readonly value: number; readonly step: number | undefined }>
  /** The latest attempt's last warning of each topic. */
  warnings: Map<string, Entry<"Notice">>
}

/** The state of a run at one moment, as read from its folder. */
export interface Run extends Readonly<Latest> {
  readonly result: RunResult
  /** `dead` is a supervisor that is gone without having ended the job. */
  readonly supervisor: "alive" | "exited" | "dead"
  readonly now: number
  readonly lastEventAt: number
  /** What a live job is doing. `stalled` is a hang that has been warned of. */
  readonly activity: Phase | "stalled" | undefined
  readonly stretches: ReadonlyArray<Stretch>
  readonly goodput: Goodput
  /** By attempt, where it is known. */
  readonly stepsLost: ReadonlyMap<number, number>
  /** A warning about lines of the journal that could not be read, if there are any. */
  readonly damage: string | undefined
}

const maxTopics = 16
const maxMetrics = 100

const updateLatest = (latest: Latest, entry: JournalEntry): void => {
  const current = !("attempt" in entry) || entry.attempt === undefined || entry.attempt === latest.started?.attempt
  if (entry._tag === "AttemptStarted" && entry.attempt > (latest.started?.attempt ?? -1)) {
    const warnings = new Map([...latest.warnings].filter(([, warning]) => warning.attempt === undefined))
    Object.assign(latest, { started: entry, progress: undefined, memory: undefined, stragglers: undefined, warnings })
  } else if (entry._tag === "JobStarted" && latest.started !== undefined) {
    latest.warnings = new Map([...latest.warnings].filter(([, warning]) => warning.attempt !== undefined))
  } else if (entry._tag === "RankStarted") latest.pids.set(entry.rank, entry.pid)
  else if (entry._tag === "CheckpointCommitted") latest.checkpoint = entry
  else if (entry._tag === "CheckpointResumed") {
    // The resumed checkpoint may be another run's, or older than one that was skipped.
    if (latest.checkpoint?.step !== entry.step) latest.checkpoint = entry
  } else if (entry._tag === "CheckpointSetAside" || entry._tag === "CheckpointSkipped") {
    if (latest.checkpoint?.step === entry.step) latest.checkpoint = undefined
  } else if (entry._tag === "Reported") {
    for (const [name, value] of Object.entries(entry.metrics)) {
      if (latest.metrics.size < maxMetrics || latest.metrics.has(name))
        latest.metrics.set(name, { value, step: entry.step })
    }
  } else if (entry._tag === "Progress" && current) latest.progress = entry
  else if (entry._tag === "Memory" && current) latest.memory = entry
  else if (entry._tag === "Stragglers" && current) latest.stragglers = entry
  else if (entry._tag === "Notice" && entry.level === "warning" && current) {
    latest.warnings.set(entry.topic, entry)
    if (latest.warnings.size > maxTopics) latest.warnings = new Map([...latest.warnings].slice(1))
  }
}

const describeDamage = ({ first, lines }: { readonly first: string; readonly lines: number }) =>
  lines === 1
    ? `${first} is damaged and was skipped, so an event may be missing here.`
    : `${lines} damaged lines were skipped, so events may be missing here. The first is ${first}.`

/** Folds a journal's entries into the state of its run. */
export const foldRun = () => {
  const builder = new ResultBuilder("")
  const timeline = new Timeline()
  const latest: Latest = { pids: new Map(), metrics: new Map(), warnings: new Map() }

  const apply = (entry: JournalEntry): void => {
    builder.apply(entry)
    timeline.apply(entry)
    updateLatest(latest, entry)
  }

  const at = (now: number, alive: boolean, result: RunResult = builder.result): Run => {
    const supervisor = result.status !== "running" ? "exited" : alive ? "alive" : "dead"
    const end = supervisor === "alive" ? Math.max(now, timeline.lastAt) : timeline.lastAt
    const stretches = timeline.stretches(end)
    const stalled = latest.started !== undefined && timeline.isStalled(latest.started.attempt)
    const activity = supervisor !== "alive" ? undefined : stalled ? "stalled" : stretches.at(-1)?.phase
    const goodput = goodputOf(timeline, end)
    return {
      ...latest,
      result,
      supervisor,
      now,
      lastEventAt: timeline.lastAt,
      activity,
      stretches,
      goodput,
      stepsLost: timeline.stepsLost(),
      damage: undefined
    }
  }
  return { builder, timeline, apply, at }
}

/**
 * Opens a run folder, and gives an effect that reads its current state, each time from the new entries only. `onEntry`
 * sees every entry once.
 */
export const openRun = Effect.fnUntraced(function* (directory: string, onEntry?: (entry: JournalEntry) => void) {
  const damaged = { lines: 0, first: "" }
  const unread = yield* openJournal(directory, {
    onDamage: (node, line) => {
      if (damaged.lines++ === 0) damaged.first = `line ${line} of events/${node}.jsonl`
    }
  })
  const { apply, at, builder, timeline } = foldRun()

  const catchUp = Stream.runForEachChunk(unread, (entries) =>
    Effect.sync(() => {
      for (const entry of entries) {
        apply(entry)
        onEntry?.(entry)
      }
    })
  )

  return Effect.gen(function* () {
    // Asked before the journal is read, so that a job that ends meanwhile is not taken for one that died.
    const hasLiveAgent = (yield* liveAgents(directory)).length > 0
    yield* catchUp
    const stored = yield* readResult(directory)
    if (stored === undefined && timeline.startedAt === undefined && !hasLiveAgent) {
      return yield* refusal(directory, "holds no run: it has no result.json, and no event that can be read.")
    }
    if (stored !== undefined) builder.merge(stored)
    const folded = builder.result
    // A full disk can keep the job's end out of result.json.
    const head =
      stored === undefined || (stored.status === "running" && !hasLiveAgent && folded.runId !== "") ? folded : stored
    // The stored outcome is an earlier job's, until this one starts an attempt.
    const waiting = hasLiveAgent && builder.isWaiting && ({ status: "running", exitCode: null, failure: null } as const)
    const { diverged, hung } = folded
    const result = { ...head, ...waiting, diverged, hung, attempts: folded.attempts }
    const damage = damaged.lines === 0 ? undefined : describeDamage(damaged)
    return { ...at(yield* Clock.currentTimeMillis, hasLiveAgent, result), damage }
  }) satisfies Effect.Effect<Run, RunFolderError>
})
