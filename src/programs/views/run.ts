import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Stream from "effect/Stream"
import type { RunFolderError } from "../../errors/runFolder.js"
import { liveAgents } from "../../layers/journal/agents.js"
import { refusal } from "../../layers/journal/files.js"
import { type Goodput, goodputOf } from "../../layers/journal/goodput.js"
import { openJournal } from "../../layers/journal/read.js"
import { ResultBuilder, type RunResult, readResult } from "../../layers/journal/result.js"
import { type Phase, type Stretch, Timeline } from "../../layers/journal/timeline.js"
import type { JournalEntry } from "../../services/Journal.js"

export type Entry<Tag extends JournalEntry["_tag"]> = Extract<JournalEntry, { _tag: Tag }>

/** The latest of each thing that a glance at a run needs. */
interface Latest {
  started?: Entry<"AttemptStarted">
  progress?: Entry<"Progress"> | undefined
  checkpoint?: Entry<"CheckpointCommitted"> | undefined
  stragglers?: Entry<"Stragglers"> | undefined
  /** The latest attempt's last warning of each topic. */
  warnings: ReadonlyMap<string, Entry<"Notice">>
}

/** A run at one moment. */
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
}

const maxTopics = 16

const note = (latest: Latest, entry: JournalEntry): void => {
  const current = !("attempt" in entry) || entry.attempt === undefined || entry.attempt === latest.started?.attempt
  if (entry._tag === "AttemptStarted" && entry.attempt > (latest.started?.attempt ?? -1)) {
    const warnings = new Map([...latest.warnings].filter(([, warning]) => warning.attempt === undefined))
    Object.assign(latest, { started: entry, progress: undefined, stragglers: undefined, warnings })
  } else if (entry._tag === "JobStarted" && latest.started !== undefined) {
    latest.warnings = new Map([...latest.warnings].filter(([, warning]) => warning.attempt !== undefined))
  } else if (entry._tag === "CheckpointCommitted") latest.checkpoint = entry
  else if (entry._tag === "CheckpointSetAside" || entry._tag === "CheckpointSkipped") {
    if (latest.checkpoint?.step === entry.step) latest.checkpoint = undefined
  } else if (entry._tag === "Progress" && current) latest.progress = entry
  else if (entry._tag === "Stragglers" && current) latest.stragglers = entry
  else if (entry._tag === "Notice" && entry.level === "warning" && current) {
    latest.warnings = new Map([...latest.warnings, [entry.topic, entry] as const].slice(-maxTopics))
  }
}

/** Each run of the effect that this gives reads only what is new. `also` sees every entry once. */
export const openRun = Effect.fnUntraced(function* (directory: string, also?: (entry: JournalEntry) => void) {
  const unread = yield* openJournal(directory)
  const builder = new ResultBuilder("")
  const timeline = new Timeline()
  const latest: Latest = { warnings: new Map() }

  const catchUp = Stream.runForEachChunk(unread, (entries) =>
    Effect.sync(() => {
      for (const entry of entries) {
        builder.apply(entry)
        timeline.apply(entry)
        note(latest, entry)
        also?.(entry)
      }
    })
  )

  return Effect.gen(function* () {
    // In this order, a job that ends meanwhile is not taken for one that died.
    const claimed = (yield* liveAgents(directory)).length > 0
    yield* catchUp
    const stored = yield* readResult(directory)
    if (stored === undefined && timeline.startedAt === undefined && !claimed) {
      return yield* refusal(directory, "holds no run: it has no result.json, and no event that can be read.")
    }
    if (stored !== undefined) builder.absorb(stored)
    const folded = builder.result
    // A full disk can keep the job's end out of result.json.
    const head =
      stored === undefined || (stored.status === "running" && !claimed && folded.runId !== "") ? folded : stored
    const result = { ...head, attempts: folded.attempts }
    const supervisor = result.status !== "running" ? "exited" : claimed ? "alive" : "dead"
    const now = yield* Clock.currentTimeMillis
    const end = supervisor === "alive" ? Math.max(now, timeline.lastAt) : timeline.lastAt
    const stretches = timeline.stretches(end)
    const stalled = latest.started !== undefined && timeline.isStalled(latest.started.attempt)
    const activity = supervisor !== "alive" ? undefined : stalled ? "stalled" : stretches.at(-1)?.phase
    const goodput = goodputOf(timeline, end)
    return { ...latest, result, supervisor, now, lastEventAt: timeline.lastAt, activity, stretches, goodput }
  }) satisfies Effect.Effect<Run, RunFolderError>
})
