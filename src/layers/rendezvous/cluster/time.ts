import * as Effect from "effect/Effect"
import type * as Scope from "effect/Scope"

/** Every interval of the protocol, derived from `--node-timeout`. All are in milliseconds. */
export const timingOf = (nodeTimeout: number) => ({
  /** Between two heartbeats on a link. */
  beat: Math.min(1000, nodeTimeout / 10),
  /** Between two renewals of a lease. */
  renewal: Math.min(2000, nodeTimeout / 5),
  /** Before a failed call to the store is made again. */
  retry: Math.min(250, nodeTimeout / 10),
  /** Silence after which a node stops trusting a link or a lease. It comes before any other node may give it up. */
  lapse: 0.9 * nodeTimeout,
  /** Silence after which the other end of a link has surely stopped trusting it. */
  lapsedThere: 0.96 * nodeTimeout,
  /** Silence after which a peer is lost. */
  lost: nodeTimeout
})
export type Timing = ReturnType<typeof timingOf>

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
