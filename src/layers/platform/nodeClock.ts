import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"

/** This node's own clock. Its readings mean nothing on any other node. */
export interface NodeClock {
  readonly now: () => number
  /** Returns once `now` has reached the deadline, which may move later meanwhile, or be infinite. */
  readonly reach: (deadline: () => number) => Effect.Effect<void>
}

/** Node's timers overflow at 2^31 ms. */
const longestSleep = 2 ** 30

/**
 * A clock that stands still while the process is suspended. So a job that is suspended and resumed as a whole loses no
 * node, and a node that was frozen alone learns that it was dropped as soon as it reads its sockets.
 */
export const makeNodeClock = (tick: number): Effect.Effect<NodeClock, never, Scope.Scope> =>
  Effect.gen(function* () {
    const clock = yield* Effect.clock
    const origin = clock.unsafeCurrentTimeNanos()
    let last = 0
    let suspended = 0
    const now = () => {
      const time = Number(clock.unsafeCurrentTimeNanos() - origin) / 1e6 - suspended
      const lost = Math.max(0, time - last - 2 * tick)
      suspended += lost
      last = time - lost
      return last
    }
    yield* Effect.sync(now).pipe(Effect.delay(tick), Effect.forever, Effect.forkScoped)
    const reach: NodeClock["reach"] = (deadline) =>
      Effect.suspend(() => {
        const left = deadline() - now()
        if (left === Number.POSITIVE_INFINITY) return Effect.never
        return left <= 0
          ? Effect.void
          : Effect.zipRight(Effect.sleep(Math.min(longestSleep, Math.ceil(left))), reach(deadline))
      })
    return { now, reach }
  })
