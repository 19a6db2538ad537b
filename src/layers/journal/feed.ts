import * as Cause from "effect/Cause"
import * as Chunk from "effect/Chunk"
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as ExecutionStrategy from "effect/ExecutionStrategy"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as Option from "effect/Option"
import * as Scope from "effect/Scope"
import * as Stream from "effect/Stream"
import type { JournalEntry } from "../../services/Journal.js"

/** The one way to read a journal while it is written. Recording never waits for a reader. */
export class Feed extends Context.Tag("effect-regroup/Feed")<
  Feed,
  {
    /** The latest entries, and each new one from now on. Once the scope has closed, the stream gives the rest and ends. */
    readonly subscribe: Effect.Effect<Stream.Stream<JournalEntry>, never, Scope.Scope>
    /** The same entries, each before `record` returns, for a view that must never lag. The listener must be quick. */
    readonly listen: (listener: (entry: JournalEntry) => void) => Effect.Effect<void, never, Scope.Scope>
  }
>() {}

export type Subscriber<R = never> = (entries: Stream.Stream<JournalEntry>) => Effect.Effect<unknown, never, R>

/** A failure's cause has interruptions in it too, if it cut other work short. */
const wasInterrupted = (exit: Exit.Exit<unknown, unknown>) =>
  Exit.isFailure(exit) && Cause.isInterruptedOnly(exit.cause)

/** Runs a subscriber beside the job. Unless it is interrupted, the scope waits for the subscriber to finish. */
export const follow = <R>(subscriber: Subscriber<R>): Effect.Effect<void, never, R | Feed | Scope.Scope> =>
  Effect.gen(function* () {
    const subscription = yield* Scope.fork(yield* Effect.scope, ExecutionStrategy.sequential)
    const entries = yield* Scope.extend((yield* Feed).subscribe, subscription)
    const reader = yield* Effect.forkScoped(subscriber(entries))
    yield* Effect.addFinalizer((exit) =>
      Effect.zipRight(
        Scope.close(subscription, exit),
        wasInterrupted(exit) ? Effect.void : Effect.interruptible(Fiber.join(reader))
      )
    )
  })

/** How many past entries a new subscription begins with. */
const replayed = 1024

/** How many readings may wait for a slow reader. Past that, the older half of them goes. */
const maxUnreadReadings = 65_536

/** A reading says where the ranks are now, so a later one makes up for its loss. No other entry is ever dropped. */
const isReading = ({ _tag }: JournalEntry) => _tag === "Reported" || _tag === "Progress" || _tag === "Memory"

/** One subscription's unread entries. Effect's sliding queues cannot choose which entries to drop. */
const makeQueue = (first: ReadonlyArray<JournalEntry>) => {
  let unread = [...first]
  let readings = unread.filter(isReading).length
  let ended = false
  const changed = Effect.unsafeMakeLatch()

  const offer = (entry: JournalEntry) => {
    unread.push(entry)
    if (isReading(entry) && ++readings > maxUnreadReadings) {
      let surplus = readings - maxUnreadReadings / 2
      readings -= surplus
      unread = unread.filter((old) => !isReading(old) || surplus-- <= 0)
    }
    changed.unsafeOpen()
  }
  const end = () => {
    ended = true
    changed.unsafeOpen()
  }
  const takeAll: Effect.Effect<Chunk.Chunk<JournalEntry>, Option.Option<never>> = Effect.suspend(() => {
    if (unread.length === 0) {
      if (ended) return Effect.fail(Option.none())
      changed.unsafeClose()
      return changed.whenOpen(takeAll)
    }
    const taken = Chunk.unsafeFromArray(unread)
    unread = []
    readings = 0
    return Effect.succeed(taken)
  })
  return { offer, end, entries: Stream.repeatEffectChunkOption(takeAll) }
}

export const makeFeed = (): Feed["Type"] & { readonly publish: (entry: JournalEntry) => void } => {
  const latest: Array<JournalEntry> = []
  const queues = new Set<ReturnType<typeof makeQueue>>()
  const listeners = new Set<(entry: JournalEntry) => void>()
  const open = Effect.sync(() => {
    const queue = makeQueue(latest)
    queues.add(queue)
    return queue
  })
  return {
    publish: (entry) => {
      if (latest.push(entry) > replayed) latest.shift()
      for (const queue of queues) queue.offer(entry)
      for (const listener of listeners) listener(entry)
    },
    listen: (listener) =>
      Effect.acquireRelease(
        Effect.sync(() => {
          for (const entry of latest) listener(entry)
          listeners.add(listener)
        }),
        () => Effect.sync(() => listeners.delete(listener))
      ),
    subscribe: Effect.acquireRelease(open, (queue) =>
      Effect.sync(() => {
        queues.delete(queue)
        queue.end()
      })
    ).pipe(Effect.map(({ entries }) => entries))
  }
}
