import * as Clock from "effect/Clock"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type * as Exit from "effect/Exit"
import * as Logger from "effect/Logger"
import * as LogLevel from "effect/LogLevel"
import * as Random from "effect/Random"
import * as Scheduler from "effect/Scheduler"
import * as Supervisor from "effect/Supervisor"

export interface VirtualRun<A, E> {
  /** Undefined if the Effect stalled, or was still running at the horizon. */
  readonly exit: Exit.Exit<A, E> | undefined
  readonly elapsed: Duration.Duration
  /** The fibers and timers that were left when it ended. */
  readonly leftFibers: number
  readonly leftTimers: number
}

interface Timer {
  readonly at: number
  readonly wake: () => void
}

/** Keeps a run that spins, without waiting for anything, from hanging its test. */
const maxStepsAtOneTime = 1_000_000

/**
 * Runs an Effect that does no I/O on a scheduler and a clock of its own. Time moves only when no fiber can, so the
 * seed fixes the whole run. TestClock does the same by sleeping a little at each timer, which is too slow for
 * thousands of runs.
 */
export const runVirtually = <A, E>(
  effect: Effect.Effect<A, E>,
  seed: number,
  horizon: Duration.DurationInput = "30 days"
): Effect.Effect<VirtualRun<A, E>> =>
  Effect.map(Supervisor.track, (supervisor) => {
    const scheduler = new Scheduler.ControlledScheduler()
    /** Sorted from the latest to the earliest, so that `pop` gives the next. */
    const timers: Array<Timer> = []
    let now = 0

    const firstNotAfter = (at: number) => {
      let [low, high] = [0, timers.length]
      while (low < high) {
        const middle = (low + high) >> 1
        if ((timers[middle]?.at ?? 0) > at) low = middle + 1
        else high = middle
      }
      return low
    }
    const nanos = () => BigInt(Math.round(now * 1e6))
    const clock: Clock.Clock = {
      [Clock.ClockTypeId]: Clock.ClockTypeId,
      unsafeCurrentTimeMillis: () => now,
      unsafeCurrentTimeNanos: nanos,
      currentTimeMillis: Effect.sync(() => now),
      currentTimeNanos: Effect.sync(nanos),
      sleep: (duration) =>
        Effect.async((resume) => {
          if (!Duration.isFinite(duration)) return
          const timer = { at: now + Duration.toMillis(duration), wake: () => resume(Effect.void) }
          timers.splice(firstNotAfter(timer.at), 0, timer)
          return Effect.sync(() => {
            const index = timers.indexOf(timer, firstNotAfter(timer.at))
            if (index >= 0) timers.splice(index, 1)
          })
        })
    }

    const fiber = Effect.runFork(
      effect.pipe(
        Effect.supervised(supervisor),
        Effect.withClock(clock),
        Effect.withRandom(Random.make(seed)),
        Logger.withMinimumLogLevel(LogLevel.None)
      ),
      { scheduler }
    )
    for (let steps = 0; steps < maxStepsAtOneTime; steps++) {
      if (scheduler.tasks.buckets.length > 0) {
        scheduler.step()
        continue
      }
      const next = timers.at(-1)
      if (fiber.unsafePoll() !== null || next === undefined || next.at > Duration.toMillis(horizon)) break
      if (next.at > now) steps = 0
      now = next.at
      timers.pop()?.wake()
    }
    return {
      exit: fiber.unsafePoll() ?? undefined,
      elapsed: Duration.millis(now),
      leftTimers: timers.length,
      supervisor
    }
  }).pipe(
    Effect.flatMap(({ supervisor, ...run }) =>
      Effect.map(supervisor.value, (fibers) => ({ ...run, leftFibers: fibers.length }))
    )
  )
