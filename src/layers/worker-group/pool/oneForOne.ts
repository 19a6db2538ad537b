import * as Context from "effect/Context"
import * as Deferred from "effect/Deferred"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as ExecutionStrategy from "effect/ExecutionStrategy"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as FiberSet from "effect/FiberSet"
import * as Layer from "effect/Layer"
import * as Mailbox from "effect/Mailbox"
import * as Scope from "effect/Scope"
import { isJobError, type JobError } from "../../../errors/job.js"
import type { Attempt, Verdict } from "../../../services/Attempt.js"
import type { Placement } from "../../../services/Devices.js"
import { replacedAfter } from "../../../services/survivors.js"
import { type LocalWorkers, type WorkerCommand, type WorkerEvent, WorkerGroup } from "../../../services/WorkerGroup.js"
import { startupFailure } from "../spec/startupFailure.js"
import { relay, unreadIn } from "./relay.js"

/*
 * One-for-one recovery, over any group. Each rank has a copy of the group's layer to itself, so that stopping it ends
 * its own processes and no others. An attempt still ends at each failure and each resize, but only the ranks that it
 * names are stopped, and the next attempt begins at once: the Schedule's pause is the replaced rank's alone.
 */

/** One run of a rank, from the wait for its start until it has been stopped. */
interface Life {
  readonly rank: number
  /** `leave` lets the rank drain first. */
  readonly end: Deferred.Deferred<{
    readonly verdict: Verdict
    readonly grace: Duration.Duration
    readonly leave: boolean
  }>
  /** Open once the rank has started, or never will. */
  readonly begun: Effect.Latch
  workers?: LocalWorkers
  drains?: true
  faulted?: true
}

/** A rank's copy of the group. */
interface Slot {
  readonly scope: Scope.CloseableScope
  group?: WorkerGroup["Type"]
}

export interface Pool {
  readonly group: WorkerGroup["Type"]
  /** Waits until the ranks that a resize adds have started, and those that it removes have gone. */
  readonly resized: Effect.Effect<void>
}

export const makePool = Effect.fnUntraced(function* <E, R>(
  layer: Layer.Layer<WorkerGroup, E, R>,
  checkDevices: Effect.Effect<void, JobError>
) {
  const context = yield* Effect.context<R>()
  const slotScopes = yield* Scope.fork(yield* Effect.scope, ExecutionStrategy.parallel)
  const fibers = yield* FiberSet.make<void, never>()
  const slots = new Map<number, Slot>()
  const lives = new Map<number, Life>()
  /** What each rank's next life must wait for. */
  const previous = new Map<number, Fiber.Fiber<void>>()
  let changes: ReadonlyArray<Effect.Effect<unknown>> = []
  let current: { readonly attempt: Attempt; readonly placement: Placement } | undefined
  let events = yield* Mailbox.make<WorkerEvent>()
  /** What the ranks say between two attempts. */
  let held: Array<readonly [Life, WorkerEvent]> = []
  let last: { readonly verdict: Verdict; readonly grace: Duration.Duration } | undefined

  const emit = (life: Life, event: WorkerEvent) => {
    if (lives.get(life.rank) === life && !events.unsafeOffer(event)) held.push([life, event])
  }

  const groupOf = Effect.fnUntraced(function* (rank: number) {
    const slot: Slot = slots.get(rank) ?? { scope: yield* Scope.fork(slotScopes, ExecutionStrategy.sequential) }
    slots.set(rank, slot)
    slot.group ??= Context.get(yield* Effect.provide(Layer.buildWithScope(layer, slot.scope), context), WorkerGroup)
    return slot.group
  })

  const live = Effect.fnUntraced(function* (life: Life, ready: Effect.Effect<void, JobError>) {
    const { rank } = life
    const exited = yield* Effect.makeLatch()
    const launch = Effect.gen(function* () {
      yield* ready
      const group = yield* Effect.mapError(groupOf(rank), (e) => (isJobError(e) ? e : startupFailure(e, [rank])))
      if (current === undefined) return yield* Effect.never
      // PyTorch's store is for ranks that start together.
      const alone = { ...current.attempt, ranks: [rank], serveTorchStore: undefined }
      life.workers = yield* group.start(alone, current.placement)
      const pass = (event: WorkerEvent) => {
        if (event._tag === "Exited") exited.unsafeOpen()
        if (event._tag === "Said" && event.message._tag === "WatchDrain") life.drains = true
        emit(life, event)
      }
      yield* relay(life.workers.events, pass, () => unreadIn(events) + held.length)
    })
    const report = (error: JobError) =>
      Effect.sync(() => {
        life.faulted = true
        emit(life, { _tag: "Faulted", error })
      })
    yield* launch.pipe(
      Effect.catchAllDefect((defect) => startupFailure(defect, [rank])),
      Effect.catchAll(report),
      Effect.raceFirst(life.end),
      Effect.ensuring(life.begun.open)
    )
    const { grace, leave, verdict } = yield* life.end
    const { drains, workers } = life
    if (workers === undefined) return
    const drain = workers.command({ _tag: "Send", ranks: [rank], message: { _tag: "Drain", reason: "resize" } })
    const [spent] = yield* Effect.timed(
      leave && drains ? Effect.zipRight(drain, Effect.timeoutOption(exited.await, grace)) : Effect.void
    )
    yield* workers.stop(verdict, Duration.subtract(grace, spent))
  }, Effect.scoped)

  const fork = (effect: Effect.Effect<void>) => FiberSet.run(fibers, Effect.interruptible(effect))
  const after = (rank: number) => Effect.asVoid(Fiber.await(previous.get(rank) ?? Fiber.void))

  const begin = Effect.fnUntraced(function* (rank: number, check: Effect.Effect<void, JobError>) {
    const life: Life = {
      rank,
      end: yield* Deferred.make<Effect.Effect.Success<Life["end"]>>(),
      begun: yield* Effect.makeLatch()
    }
    const gone = after(rank)
    const pause = slots.has(rank) || previous.has(rank) ? (last?.verdict.restartAfter ?? Duration.zero) : Duration.zero
    const wait = Duration.isZero(pause) ? gone : Effect.zipRight(gone, Effect.sleep(pause), { concurrent: true })
    lives.set(rank, life)
    // A life that ends before it has started still stands for the one before it.
    previous.set(rank, yield* fork(Effect.zipRight(live(life, Effect.zipRight(wait, check)), gone)))
    return life
  })

  const end = (life: Life, leave: boolean) => {
    lives.delete(life.rank)
    return last === undefined ? Effect.void : Deferred.succeed(life.end, { ...last, leave })
  }

  const remove = Effect.fnUntraced(function* (rank: number) {
    const life = lives.get(rank)
    if (life !== undefined) yield* end(life, true)
    const release = Effect.suspend(() => {
      const slot = slots.get(rank)
      slots.delete(rank)
      return slot === undefined ? Effect.void : Scope.close(slot.scope, Exit.void)
    })
    const removal = yield* fork(Effect.zipRight(after(rank), release))
    previous.set(rank, removal)
    return Fiber.await(removal)
  })

  const command = (command: WorkerCommand) =>
    Effect.forEach(
      command.ranks,
      (rank) => lives.get(rank)?.workers?.command({ ...command, ranks: [rank] }) ?? Effect.void,
      { discard: true }
    )

  const stop = Effect.fnUntraced(function* (verdict: Verdict, grace: Duration.Duration) {
    last = { verdict, grace }
    const replaced = replacedAfter(verdict.outcome)
    const over = verdict.restartAfter === null
    for (const life of [...lives.values()])
      if (over || life.faulted || replaced.includes(life.rank)) yield* end(life, false)
    if (over) yield* FiberSet.awaitEmpty(fibers)
  })

  const start = Effect.fnUntraced(function* (attempt: Attempt, placement: Placement) {
    const before = current?.attempt.ranks ?? []
    current = { attempt, placement }
    events = yield* Mailbox.make<WorkerEvent>()
    const said = held
    held = []
    const removals = yield* Effect.forEach(before.slice(attempt.ranks.length), remove)
    for (const [life, event] of said) emit(life, event)
    const check = yield* Effect.cached(checkDevices)
    const begun = yield* Effect.forEach(
      attempt.ranks.filter((rank) => !lives.has(rank)),
      (rank) => begin(rank, check)
    )
    if (before.length !== attempt.ranks.length)
      changes = [...removals, ...begun.filter(({ rank }) => rank >= before.length).map((life) => life.begun.await)]
    return { events, command, stop } satisfies LocalWorkers
  }, Effect.uninterruptible)

  // A layer that cannot be built at all ends the job, as it does without this one.
  yield* groupOf(0)
  return { group: { start }, resized: Effect.suspend(() => Effect.all(changes, { discard: true })) } satisfies Pool
})
