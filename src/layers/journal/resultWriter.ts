/** Keeps `result.json` up to date, in the background. */
import * as fs from "node:fs/promises"
import * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as FiberSet from "effect/FiberSet"
import type { JournalEntry } from "../../services/Journal.js"
import { replaceFileLater } from "../platform/files.js"
import type { FolderQueue } from "../platform/folderQueue.js"
import { liveAgentsThrough } from "./agents.js"
import { parseResult, resultFile } from "./result.js"
import { hasOutcome, type ResultBuilder, resultTags } from "./resultBuilder.js"

/** Changes that no one waits for reach the file after this long, when the restart is already under way. */
const lazyDelay = "100 millis"

/**
 * The file has a line for each attempt, and is written whole. So that a restart's cost does not grow with those before
 * it, each attempt and each minute pay for so many of the old lines, and a longer file is written less often.
 */
const linesPaid = 500

interface Options {
  readonly directory: string
  readonly queue: FolderQueue
  readonly builder: ResultBuilder
  /** Set if other nodes may share the folder: this agent's own claim. */
  readonly shared: { readonly file: string; readonly release: Effect.Effect<void> } | undefined
  readonly onLoss: (cause: unknown) => void
}

export const makeResultWriter = Effect.fnUntraced(function* ({ builder, directory, onLoss, queue, shared }: Options) {
  const file = resultFile(directory)
  const fork = yield* FiberSet.makeRuntime()
  const oneAtATime = (yield* Effect.makeSemaphore(1)).withPermits(1)
  /** Open while the file lacks a change. */
  const stale = yield* Effect.makeLatch()
  const state = { attempted: false, leading: false, lastVerdict: false, due: false }
  let ownAttempt = Number.POSITIVE_INFINITY
  const credit = { lines: linesPaid, at: yield* Clock.currentTimeMillis }

  const isPaidFor = Effect.map(Clock.currentTimeMillis, (now) => {
    const cost = builder.oldAttempts
    credit.lines = Math.min(cost + 2 * linesPaid, credit.lines + (linesPaid * (now - credit.at)) / 60_000)
    credit.at = now
    if (credit.lines < cost) return false
    credit.lines -= cost
    return true
  })

  const readStored = Effect.promise(() =>
    queue
      .run(file, () => fs.readFile(file))
      .then(
        (bytes) => Either.getOrUndefined(parseResult(file, new TextDecoder().decode(bytes))),
        () => undefined
      )
  )

  /**
   * Of the nodes in one folder, the one that leads the attempt writes, since it knows the most. The others write
   * only to open or close the job, in case that one has not come yet or has died.
   */
  const save = Effect.fnUntraced(function* (moment: "start" | "middle" | "end") {
    state.due = false
    if (moment === "middle" && !(yield* isPaidFor)) return yield* stale.open
    stale.unsafeClose()
    if (shared !== undefined) {
      // The claim goes first, so that the last of several nodes that end together finds itself alone, and writes.
      if (moment === "end") yield* shared.release
      const writes =
        state.leading || (yield* liveAgentsThrough(queue, directory)).every((it) => it.file === shared.file)
      if (!writes && moment === "middle") return
      const stored = yield* readStored
      // The job went on without this node, whose end is not the job's.
      if (moment === "end" && stored?.attempts.some(({ attempt }) => attempt > ownAttempt)) return
      const running = stored?.status === "running"
      const needed = moment === "start" ? !running : stored === undefined || (running && state.lastVerdict)
      if ((!writes && !needed) || (!state.attempted && stored !== undefined && hasOutcome(stored))) return
      if (stored !== undefined) builder.merge(stored)
    } else if (builder.isWaiting) return
    yield* Effect.promise(() =>
      queue.run(file, () => replaceFileLater(file, builder.text, moment === "end")).catch(onLoss)
    )
  }, oneAtATime)

  const saveLazily = Effect.gen(function* () {
    yield* Effect.zipRight(stale.await, Effect.sleep(builder.oldAttempts < linesPaid / 4 ? lazyDelay : "10 seconds"))
    yield* stale.whenOpen(save("middle"))
  })
  fork(Effect.interruptible(Effect.forever(saveLazily)))

  const soon = (moment: "start" | "middle") => {
    if (state.due && moment === "middle") return
    state.due = true
    fork(Effect.interruptible(save(moment)))
  }

  return {
    /** Call it once `builder` has the entry. */
    hear: (entry: JournalEntry): void => {
      if (resultTags.includes(entry._tag)) stale.unsafeOpen()
      if (entry._tag === "JobStarted") soon("start")
      else if (entry._tag === "AttemptDecided") {
        state.lastVerdict = entry.verdict.restartAfter === null
        soon("middle")
      } else if (entry._tag === "AttemptStarted") {
        const resumes = !state.attempted && entry.attempt > 0
        Object.assign(state, { attempted: true, leading: false })
        ownAttempt = entry.attempt
        credit.lines += linesPaid
        if (resumes) soon("start")
      }
      // Other nodes record the start of their own ranks alone.
      else if (entry._tag === "RankStarted") state.leading ||= entry.rank === 0
    },
    finish: save("end")
  }
})
