import { randomUUID } from "node:crypto"
import { join } from "node:path"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as FiberSet from "effect/FiberSet"
import * as Schema from "effect/Schema"
import * as Stream from "effect/Stream"
import { cutText } from "../../errors/cut.js"
import { JobEvent, Journal, type JournalEntry } from "../../services/Journal.js"
import { openAppender } from "../platform/appender.js"
import { describeAgent, makeClaimant } from "../platform/claims.js"
import { codeOf, describeCause, makeFoldersNow, namesIn } from "../platform/files.js"
import { openFolderQueue } from "../platform/folderQueue.js"
import { claimFiles, liveAgents } from "./agents.js"
import { LostSteps } from "./lostSteps.js"
import { openJournal } from "./read.js"
import { makeJournal } from "./recorder.js"
import { readResult } from "./result.js"
import { ResultBuilder, resultTags } from "./resultBuilder.js"
import { makeResultWriter } from "./resultWriter.js"
import { formatVersion, reading, refusal } from "./runFolder.js"
import { ReportThinner } from "./thin.js"

export interface Options {
  /** The run folder. It is made if need be, and resumed if it holds a run. */
  readonly directory: string
  /** The id of a new run. A resumed run keeps its own. */
  readonly runId?: string | undefined
  /** Any text that all nodes of one job have in common, which lets them share the folder. Only its hash is stored. */
  readonly job?: string | undefined
}

/** The most of the journal that waits for a disk which has stalled. */
const maxBacklogBytes = 16 * 1024 * 1024

const encodeEvent = Schema.encodeEither(JobEvent)

const lineOf = (entry: JournalEntry) => {
  const event = cutText(Either.getOrThrow(encodeEvent(entry)))
  return Buffer.from(`${JSON.stringify({ version: formatVersion, at: entry.at, ...Object(event) })}\n`)
}

/** What the folder holds of earlier jobs. The journal is the truth, since `result.json` can lag behind a killed job. */
const readHistory = Effect.fnUntraced(function* ({ directory, runId }: Options) {
  const stored = yield* readResult(directory)
  const builder = new ResultBuilder(stored?.runId ?? runId ?? randomUUID())
  let lastCheckpoint: Journal["Type"]["lastCheckpoint"]
  const tags = [...resultTags, "CheckpointCommitted", "CheckpointResumed"] as const
  yield* Stream.runForEachChunk(yield* openJournal(directory, { tags }), (entries) =>
    Effect.sync(() => {
      for (const entry of entries) {
        if ("path" in entry) lastCheckpoint = { path: entry.path, step: entry.step }
        else builder.apply(entry)
      }
    })
  )
  if (stored !== undefined) builder.merge(stored)
  // A full disk may have kept an attempt out of both files, and its logs must not be mixed with a new one's.
  const logs = yield* reading(directory, () => namesIn(directory).map((name) => /^attempt_(\d{1,9})$/.exec(name)?.[1]))
  const firstAttempt = logs.reduce((next, n) => Math.max(next, Number(n ?? -1) + 1), builder.nextAttempt)
  const lastWorldSize = builder.result.attempts.at(-1)?.worldSize
  return {
    builder,
    earlier: { firstAttempt, lastCheckpoint, lastWorldSize },
    runId: stored?.runId ?? builder.result.runId
  }
})

/** A journal that writes to a run folder. */
export const openRunFolder = Effect.fn("FileJournal.open")(function* (options: Options) {
  const { directory } = options
  const tolerate = (write: () => void) =>
    Effect.try({ try: write, catch: (cause) => cause }).pipe(
      Effect.catchAll((cause) =>
        // The first event will meet the full disk too, and warn of it.
        codeOf(cause) === "ENOSPC" || codeOf(cause) === "EDQUOT"
          ? Effect.void
          : refusal(directory, `cannot be used as a run folder: ${describeCause(cause)}`)
      )
    )
  const fork = yield* FiberSet.makeRuntime()
  let warn = (message: string): unknown => fork(Effect.logWarning(message))
  let lost = false
  const onLoss = (cause: unknown) => {
    if (lost) return
    lost = true
    warn(`cannot write to ${directory}: ${describeCause(cause)}. The job goes on, but its record will have gaps.`)
  }

  yield* readResult(directory)
  yield* tolerate(() => makeFoldersNow(join(directory, "events")))
  const queue = yield* openFolderQueue(directory, (message) => warn(message))
  const claimant = yield* makeClaimant(claimFiles(queue, directory, tolerate), options.job)
  const node = yield* Either.mapLeft(yield* claimant.claim, (rival) =>
    refusal(
      directory,
      `another job is running in this folder (${describeAgent(rival)}). Stop it, or use another folder.`
    )
  )
  const { builder, earlier, runId } = yield* readHistory(options)
  if ((yield* liveAgents(directory)).every(({ file }) => file === claimant.file)) builder.close("lost")

  const events = yield* Effect.acquireRelease(
    Effect.sync(() =>
      openAppender(queue, join(directory, "events", `${node}.jsonl`), {
        mode: "lines",
        backlog: { bytes: 0 },
        maxBytes: maxBacklogBytes,
        onLoss
      })
    ),
    ({ close }) => Effect.sync(close)
  )
  const shared = options.job === undefined ? undefined : claimant
  const result = yield* makeResultWriter({ directory, queue, builder, shared, onLoss })
  const thinner = new ReportThinner()

  const append = (entry: JournalEntry) =>
    Either.mapLeft(
      Either.try(() => events.write(lineOf(entry))),
      onLoss
    )

  /** Only the job's end waits for the disk. */
  const store = (entry: JournalEntry): Effect.Effect<void> =>
    Effect.suspend(() => {
      if (entry._tag === "Reported") return Effect.sync(() => void (thinner.admits(entry) && append(entry)))
      builder.apply(entry)
      for (const line of [...(entry._tag === "AttemptDecided" ? thinner.drain() : []), entry]) append(line)
      if (entry._tag !== "JobEnded" || entry.concurrent) return Effect.sync(() => result.hear(entry))
      const message = `${directory} lacks the end of this job's record and logs, as its file system does not answer`
      return Effect.flatMap(queue.settle(result.finish, entry.status === "interrupted"), (settled) =>
        settled ? Effect.void : journal.record({ _tag: "Notice", level: "warning", topic: "disk", message })
      )
    })

  const scope = yield* Effect.scope

  /** Looks for lost steps in the files, which hold other nodes' and earlier jobs' steps. The job does not wait for it. */
  const checkStoredSteps = (first: JobEvent & { readonly attempt: number }) =>
    Effect.gen(function* () {
      const lostSteps = new LostSteps()
      const stored = yield* openJournal(directory, { queue, tags: ["Reported", "JobEnded"] })
      yield* Stream.runForEachChunk(stored, (entries) => {
        for (const entry of entries)
          if (!("attempt" in entry) || (entry.attempt ?? 0) < first.attempt) lostSteps.apply(entry)
        return Effect.void
      })
      const warning = lostSteps.apply(first)
      if (warning !== undefined) yield* journal.record(warning)
    }).pipe(Effect.ignore, Effect.interruptible, Effect.forkIn(scope), Effect.asVoid)

  const services = yield* makeJournal(
    { runId, write: (entry) => Effect.uninterruptible(store(entry)) },
    earlier,
    checkStoredSteps
  )
  const journal: Journal["Type"] = Context.get(services, Journal)
  warn = (message) => fork(journal.record({ _tag: "Notice", level: "warning", topic: "disk", message }))
  return services
})
