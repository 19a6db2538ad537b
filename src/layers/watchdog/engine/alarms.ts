import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"

export interface Alarms {
  readonly now: () => number
  readonly set: (key: string, at: number, ring: Effect.Effect<void>) => void
  readonly cancel: (key: string) => void
  readonly cancelAll: () => void
  /** From now on, wakes at least this often, so as to notice that the process was suspended in between. */
  readonly watchForSuspension: (every: number) => void
}

/** Waking later than this after the planned time means that the supervisor did not run meanwhile. */
const slackMillis = 250

/** Node's timers overflow at 2^31 ms. */
const longestSleep = 2 ** 30

/**
 * Any number of alarms on one timer. Setting one is a map write, and moves the timer only if it is the earliest,
 * so an alarm for every collective costs next to nothing.
 */
export const makeAlarms = (
  inTurn: (effect: Effect.Effect<void>) => Effect.Effect<void>,
  startAt: number = 0
): Effect.Effect<Alarms, never, Scope.Scope> =>
  Effect.gen(function* () {
    const clock = yield* Effect.clock
    const origin = clock.unsafeCurrentTimeNanos()
    const alarms = new Map<string, { readonly at: number; readonly ring: Effect.Effect<void> }>()
    const moved = Effect.unsafeMakeLatch()
    let wakeAt = Number.POSITIVE_INFINITY
    let tick = Number.POSITIVE_INFINITY
    let suspended = 0

    const now = () => {
      const time = Number(clock.unsafeCurrentTimeNanos() - origin) / 1e6 + startAt - suspended
      const lost = Number.isFinite(tick) ? Math.max(0, time - wakeAt - slackMillis) : 0
      suspended += lost
      return time - lost
    }

    const ringDue = Effect.gen(function* () {
      const time = now()
      const due = [...alarms].filter(([, alarm]) => alarm.at <= time).sort(([, a], [, b]) => a.at - b.at)
      for (const [key, alarm] of due) {
        // An earlier one may have moved or cancelled it.
        if (alarms.get(key) !== alarm) continue
        alarms.delete(key)
        yield* alarm.ring
      }
    })

    const sleep = Effect.suspend(() => {
      const time = now()
      let next = time + tick
      for (const { at } of alarms.values()) next = Math.min(next, at)
      wakeAt = Math.max(time, next)
      moved.unsafeClose()
      if (next <= time) return Effect.yieldNow()
      if (!Number.isFinite(next)) return moved.await
      return Effect.asVoid(Effect.timeoutOption(moved.await, Math.min(longestSleep, Math.ceil(next - time))))
    })

    yield* Effect.forkScoped(Effect.forever(Effect.zipRight(sleep, inTurn(ringDue))))

    return {
      now,
      set: (key, at, ring) => {
        if (at === Number.POSITIVE_INFINITY) return void alarms.delete(key)
        alarms.set(key, { at, ring })
        if (at < wakeAt) moved.unsafeOpen()
      },
      cancel: (key) => void alarms.delete(key),
      cancelAll: () => alarms.clear(),
      watchForSuspension: (every) => {
        if (every >= tick) return
        tick = every
        moved.unsafeOpen()
      }
    }
  })
