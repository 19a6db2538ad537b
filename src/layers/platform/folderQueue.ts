/**
 * A running job's way to its run folder, which may be on a disk that stalls. Calls go through Node's threads, one at a
 * time and in order, so a stall holds one thread and never the event loop. Its times are real, as the disk's are.
 */
import { resolve } from "node:path"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Option from "effect/Option"
import type * as Scope from "effect/Scope"
import { formatDuration } from "../../errors/format.js"
import { Shutdown } from "../../services/Shutdown.js"
import { onDisk } from "./files.js"

const limits = {
  /** What an attempt waits for a call that it can do without. */
  briefMillis: 500,
  warnMillis: 5000,
  /** What the job's end waits for one call; and for all of them, once it has been asked to stop. */
  patienceMillis: 30_000,
  hurriedMillis: 1500
}

export interface FolderQueue {
  /** `path` is for the warning of a stall. The caller must bound how many of its calls wait. */
  readonly run: <A>(path: string, call: () => Promise<A>) => Promise<A>
  /** Gives none if the call fails, or the disk is too slow to wait for. */
  readonly briefly: <A>(path: string, call: () => Promise<A>) => Effect.Effect<Option.Option<A>>
  /** Waits for `work` and then for the queue, unless the disk has stalled. It says whether they have finished. */
  readonly settle: (work: Effect.Effect<unknown>, hurry: boolean) => Effect.Effect<boolean>
  /** The bytes of logs that wait. */
  readonly backlog: { bytes: number }
}

const makeQueue = () => {
  const warners = new Set<(message: string) => void>()
  let last: Promise<unknown> = Promise.resolve()
  let waiting = 0
  let since: number | undefined
  let warnedAt = Number.NEGATIVE_INFINITY

  const warn = (path: string) => {
    const [first] = warners
    if (performance.now() - warnedAt < 60_000) return
    warnedAt = performance.now()
    first?.(
      `the file system has not answered for ${formatDuration(limits.warnMillis)}, at ${path}. The job goes on, and its logs and record wait in memory.`
    )
  }
  const run: FolderQueue["run"] = (path, call) => {
    waiting++
    const result = last.then(() => {
      since = performance.now()
      // In ticks, since a process that was suspended or busy has not been waiting for the disk.
      let ticks = 0
      const timer = setInterval(() => ++ticks === 10 && warn(path), limits.warnMillis / 10).unref()
      return onDisk(call()).finally(() => {
        clearInterval(timer)
        since = undefined
        waiting--
      })
    })
    last = result.catch(() => {})
    return result
  }
  const drained = async () => {
    while (waiting > 0) await last
  }
  const stalledFor = () => (since === undefined ? 0 : performance.now() - since)
  return { run, drained, stalledFor, warners, backlog: { bytes: 0 }, hurriedAt: Number.POSITIVE_INFINITY }
}

/** The journal and the groups of one job share a queue. */
const queues = new Map<string, ReturnType<typeof makeQueue>>()

/** Closing the scope waits as `settle` does. Of those who share the queue, the first to open it hears of a stall. */
export const openFolderQueue = Effect.fnUntraced(function* (
  directory: string,
  warn: (message: string) => void
): Effect.fn.Return<FolderQueue, never, Scope.Scope> {
  const key = resolve(directory)
  const queue = queues.get(key) ?? makeQueue()
  const { backlog, run, warners } = queue
  const warner = (message: string) => warn(message)
  let stopping = false

  const settle: FolderQueue["settle"] = (work, hurry) => {
    const givenUp = Effect.async<boolean>((resume) => {
      const look = () => {
        if (hurry || stopping) queue.hurriedAt = Math.min(queue.hurriedAt, performance.now())
        const late = performance.now() - queue.hurriedAt > limits.hurriedMillis && queue.stalledFor() > 0
        if (late || queue.stalledFor() > limits.patienceMillis) resume(Effect.succeed(false))
      }
      const timer = setInterval(look, 50)
      return Effect.sync(() => clearInterval(timer))
    })
    const done = Effect.map(Effect.zipRight(work, Effect.promise(queue.drained)), () => {
      queue.hurriedAt = Number.POSITIVE_INFINITY
      return true
    })
    return Effect.raceFirst(Effect.interruptible(done), Effect.interruptible(givenUp))
  }

  const heed = Effect.map((yield* Shutdown).requested, () => {
    stopping = true
  })
  yield* Effect.forkScoped(Effect.interruptible(heed))
  yield* Effect.acquireRelease(
    Effect.sync(() => queues.set(key, queue) && warners.add(warner)),
    (_, exit) =>
      Effect.map(settle(Effect.void, Exit.isInterrupted(exit)), () => {
        if (warners.delete(warner) && warners.size === 0) queues.delete(key)
      })
  )

  const briefly: FolderQueue["briefly"] = (path, call) =>
    Effect.async((resume) => {
      const none = () => resume(Effect.succeedNone)
      if (queue.stalledFor() > limits.briefMillis) return none()
      const timer = setTimeout(none, limits.briefMillis)
      run(path, call)
        .then((value) => resume(Effect.succeed(Option.some(value))), none)
        .finally(() => clearTimeout(timer))
    })
  return { run, briefly, settle, backlog }
})
