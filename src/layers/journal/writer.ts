import { randomUUID } from "node:crypto"
import { closeSync, fstatSync, mkdirSync, openSync, readSync, writeSync } from "node:fs"
import { join } from "node:path"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Schema from "effect/Schema"
import * as Stream from "effect/Stream"
import { JobEvent, Journal, type JournalEntry } from "../../services/Journal.js"
import { codeOf, describeCause, namesIn, replaceFile } from "../platform/files.js"
import { claimFolder } from "./claim.js"
import { LostSteps } from "./lostSteps.js"
import { openJournal } from "./read.js"
import { makeJournal } from "./recorder.js"
import { readResult, resultFile } from "./result.js"
import { ResultBuilder, resultTags } from "./resultBuilder.js"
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

/** Changes that no one waits for reach `result.json` after this long, when the restart is already under way. */
const lazyWriteDelay = "100 millis"

const encodeEvent = Schema.encodeEither(JobEvent)

/** Appends lines. If the file ends in half a line, this job's or an earlier one's, it starts a new line first. */
const appender = (file: string) => {
  let fd: number | undefined
  let torn = false
  const open = () => {
    const opened = openSync(file, "a+")
    const { size } = fstatSync(opened)
    const last = Buffer.from("\n")
    if (size > 0) readSync(opened, last, 0, 1, size - 1)
    torn = last.toString() !== "\n"
    return opened
  }
  const append = (entry: JournalEntry) => {
    const json = { version: formatVersion, at: entry.at, ...Either.getOrThrow(encodeEvent(entry)) }
    fd ??= open()
    const bytes = Buffer.from(`${torn ? "\n" : ""}${JSON.stringify(json)}\n`)
    for (let written = 0; written < bytes.length; ) {
      written += writeSync(fd, bytes, written)
      torn = written < bytes.length
    }
  }
  return { append, close: () => fd !== undefined && closeSync(fd) }
}

/** What the folder holds of earlier jobs. The journal is the truth, since `result.json` can lag behind a killed job. */
const readHistory = Effect.fnUntraced(function* ({ directory, runId }: Options) {
  const stored = yield* readResult(directory)
  const builder = new ResultBuilder(stored?.runId ?? runId ?? randomUUID())
  yield* Stream.runForEachChunk(yield* openJournal(directory, { tags: resultTags }), (entries) =>
    Effect.sync(() => {
      for (const entry of entries) builder.apply(entry)
    })
  )
  if (stored !== undefined) builder.merge(stored)
  // A full disk may have kept an attempt out of both files, and its logs must not be mixed with a new one's.
  const logs = yield* reading(directory, () => namesIn(directory).map((name) => /^attempt_(\d{1,9})$/.exec(name)?.[1]))
  const firstAttempt = logs.reduce((next, n) => Math.max(next, Number(n ?? -1) + 1), builder.nextAttempt)
  return { builder, firstAttempt, runId: stored?.runId ?? builder.result.runId }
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
  yield* readResult(directory)
  yield* tolerate(() => mkdirSync(join(directory, "events"), { recursive: true }))
  const claim = yield* claimFolder(directory, options.job, tolerate)
  const { builder, firstAttempt, runId } = yield* readHistory(options)
  if ((yield* claim.others).length === 0) builder.close("lost")

  const events = yield* Effect.acquireRelease(
    Effect.sync(() => appender(join(directory, "events", `${claim.node}.jsonl`))),
    ({ close }) => Effect.ignore(Effect.try(close))
  )
  const thinner = new ReportThinner()
  /** Open while `result.json` lacks a change. */
  const stale = yield* Effect.makeLatch()
  const state = { warned: false, leading: false, lastVerdict: false }

  const writing = (write: () => void): Effect.Effect<void> =>
    Effect.catchAll(Effect.try(write), ({ cause }) => {
      if (state.warned) return Effect.void
      state.warned = true
      const message = `cannot write to ${directory}: ${describeCause(cause)}. The job goes on, but its record will have gaps.`
      return journal.record({ _tag: "Notice", level: "warning", topic: "disk", message })
    })

  /**
   * Of the nodes in one folder, the one that leads the attempt writes, since it knows the most. The others write
   * only to open or close the job, in case that one has not come yet or has died.
   */
  const saveResult = Effect.fnUntraced(function* (moment: "start" | "middle" | "end") {
    stale.unsafeClose()
    if (options.job !== undefined) {
      const alone = (yield* claim.others).length === 0
      if (!alone && !state.leading && moment === "middle") return
      const stored = yield* Effect.orElseSucceed(readResult(directory), () => undefined)
      const running = stored?.status === "running"
      const needed = moment === "start" ? !running : stored === undefined || (running && state.lastVerdict)
      if (!alone && !state.leading && !needed) return
      if (stored !== undefined) builder.merge(stored)
    }
    yield* writing(() => replaceFile(resultFile(directory), builder.text, moment === "end"))
  })

  const store = (entry: JournalEntry): Effect.Effect<void> => {
    if (entry._tag === "Reported") return thinner.admits(entry) ? writing(() => events.append(entry)) : Effect.void
    const skipped = entry._tag === "AttemptDecided" ? thinner.drain() : []
    const append = writing(() => {
      builder.apply(entry)
      for (const line of [...skipped, entry]) events.append(line)
    })
    switch (entry._tag) {
      case "JobStarted":
        return Effect.zipRight(append, saveResult("start"))
      case "AttemptDecided":
        state.lastVerdict = entry.verdict.restartAfter === null
        return Effect.zipRight(append, saveResult("middle"))
      case "JobEnded":
        if (entry.concurrent) break
        // The claim is released first, so that the last of several nodes that end together finds itself alone, and writes.
        return Effect.all([append, options.job === undefined ? Effect.void : claim.release, saveResult("end")])
      case "AttemptStarted":
        state.leading = false
        break
      case "RankStarted":
        // Other nodes record the start of their own ranks alone.
        state.leading ||= entry.rank === 0
    }
    return resultTags.includes(entry._tag) ? Effect.zipRight(append, stale.open) : append
  }

  const scope = yield* Effect.scope

  /** Looks for lost steps in the files, which hold other nodes' and earlier jobs' steps. The job does not wait for it. */
  const checkStoredSteps = (first: JobEvent & { readonly attempt: number }) =>
    Effect.gen(function* () {
      const lostSteps = new LostSteps()
      const stored = yield* openJournal(directory, { tags: ["Reported", "JobEnded"] })
      yield* Stream.runForEachChunk(stored, (entries) => {
        for (const entry of entries)
          if (!("attempt" in entry) || (entry.attempt ?? 0) < first.attempt) lostSteps.apply(entry)
        return Effect.yieldNow()
      })
      const warning = lostSteps.apply(first)
      if (warning !== undefined) yield* journal.record(warning)
    }).pipe(Effect.ignore, Effect.interruptible, Effect.forkIn(scope), Effect.asVoid)

  const services = yield* makeJournal(
    { runId, write: (entry) => Effect.uninterruptible(store(entry)) },
    firstAttempt,
    checkStoredSteps
  )
  const journal: Journal["Type"] = Context.get(services, Journal)
  yield* stale.await.pipe(
    Effect.zipRight(Effect.sleep(lazyWriteDelay)),
    Effect.zipRight(stale.whenOpen(saveResult("middle"))),
    Effect.forever,
    Effect.interruptible,
    Effect.forkScoped
  )
  return services
})
