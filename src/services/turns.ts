import { setImmediate } from "node:timers"
import type * as Clock from "effect/Clock"
import * as Effect from "effect/Effect"
import type * as Fiber from "effect/Fiber"
import * as Scheduler from "effect/Scheduler"

/*
 * Effect wakes a fiber in a microtask, so fibers that keep waking one another never let the event loop turn, and no
 * timer, signal or socket is heard. A job's fibers therefore run on a Scheduler that stops them now and then.
 */

/** How long a job's fibers may run before the event loop gets a turn. */
const sliceMillis = 5

type AnyFiber = Fiber.RuntimeFiber<unknown, unknown>

class TurnScheduler implements Scheduler.Scheduler {
  /** When the first task since the last turn ran, in real time and by the Clock. */
  private slice: { readonly real: number; readonly nanos: bigint } | undefined
  private held: Array<Parameters<Scheduler.Scheduler["scheduleTask"]>> = []
  private readonly inner: Scheduler.Scheduler
  private readonly clock: Clock.Clock

  constructor(inner: Scheduler.Scheduler, clock: Clock.Clock) {
    this.inner = inner
    this.clock = clock
  }

  isDue(): boolean {
    if (this.held.length > 0) return true
    if (this.slice === undefined) {
      this.slice = { real: performance.now(), nanos: this.clock.unsafeCurrentTimeNanos() }
      setImmediate(() => this.turn())
      return false
    }
    const real = performance.now() - this.slice.real
    if (real < sliceMillis) return false
    // TestClock takes a turn of the event loop to mean that all fibers are waiting. So only a Clock that keeps up with
    // real time gets one.
    return Math.abs(Number(this.clock.unsafeCurrentTimeNanos() - this.slice.nanos) / 1e6 - real) < real / 2
  }

  private turn() {
    const { held } = this
    this.held = []
    this.slice = undefined
    for (const [task, priority, fiber] of held) this.scheduleTask(task, priority, fiber)
  }

  scheduleTask(task: Scheduler.Task, priority: number, fiber?: AnyFiber) {
    this.inner.scheduleTask(
      () => void (this.isDue() ? this.held.push([task, priority, fiber]) : task()),
      priority,
      fiber
    )
  }

  shouldYield(fiber: AnyFiber) {
    return this.inner.shouldYield(fiber)
  }
}

/** The Scheduler of `effect-regroup/v4` is one too. */
const takesTurns = (scheduler: Scheduler.Scheduler): scheduler is Scheduler.Scheduler & Pick<TurnScheduler, "isDue"> =>
  "isDue" in scheduler

/** Runs the Effect, and all that it forks, so that the event loop still turns. The order of their steps is kept. */
export const withTurns = <A, E, R>(effect: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  Effect.withFiberRuntime(({ currentScheduler: inner }) => {
    // Under `runSync`, or in a simulation, nothing waits for the event loop.
    const byHand = inner instanceof Scheduler.SyncScheduler || inner instanceof Scheduler.ControlledScheduler
    if (byHand || takesTurns(inner)) return effect
    return Effect.clockWith((clock) => Effect.withScheduler(effect, new TurnScheduler(inner, clock)))
  })

/** For a loop that may never wait: Effect itself stops a fiber only after thousands of steps, however long they take. */
export const giveWayIfDue: Effect.Effect<void> = Effect.withFiberRuntime(({ currentScheduler }) =>
  takesTurns(currentScheduler) && currentScheduler.isDue() ? Effect.yieldNow() : Effect.void
)
