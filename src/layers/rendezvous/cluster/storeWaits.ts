import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import { type RendezvousRefusedError, StoreLostError } from "../../../errors/cluster.js"
import { formatDuration } from "../../../errors/format.js"
import type { StoreError } from "../store/Store.js"
import type { Agent } from "./admission.js"
import { timingOf } from "./timing.js"

/**
 * A store may renew leases and yet refuse writes, or never show them. So each wait on it has its own deadline, the store
 * timeout, at which `failed` fails. The waits themselves go on, so race them with that.
 */
export interface StoreWaits {
  /** Fails once this node can no longer take part. */
  readonly failed: Deferred.Deferred<never, StoreLostError | RendezvousRefusedError>
  /** Whether `failed` is for writes that the store refused, as it will any node's. */
  readonly wasRefused: () => boolean
  readonly lose: (reason: string) => Effect.Effect<void>
  /** Loses the store, for a wait that has lasted too long. `task` completes "this node has not". */
  readonly giveUp: (task: string, problem: StoreError | undefined) => Effect.Effect<void>
  /** The wait before a failed call is made again. */
  readonly pause: (error: StoreError) => Effect.Effect<void>
  /** Race it with a wait: it warns, and gives up at the deadline. `problem` gives the wait's latest. */
  readonly deadline: (task: string, problem: () => StoreError | undefined) => Effect.Effect<never>
  /** Retries a call until it succeeds, within the deadline. */
  readonly retrying: <A>(task: string, call: Effect.Effect<A, StoreError>) => Effect.Effect<A>
}

const warnAfter = 5000

/** A job that `hasEnded` needs its store no more. */
export const makeStoreWaits = Effect.fnUntraced(function* (
  { backend, clock, settings }: Agent,
  hasEnded: () => boolean
): Effect.fn.Return<StoreWaits> {
  const { nodeTimeout, storeTimeout } = settings.terms
  const failed: StoreWaits["failed"] = yield* Deferred.make<never, StoreLostError | RendezvousRefusedError>()
  let wasRefused = false
  let warnedAt = Number.NEGATIVE_INFINITY

  const lose = (reason: string) =>
    Effect.suspend(() =>
      hasEnded()
        ? Effect.void
        : Effect.asVoid(Deferred.fail(failed, new StoreLostError({ ranks: [], endpoint: backend.endpoint, reason })))
    )

  const giveUp = Effect.fnUntraced(function* (task: string, problem: StoreError | undefined) {
    if (yield* Deferred.isDone(failed)) return
    const time = formatDuration(storeTimeout)
    wasRefused = problem?.kind === "readOnly" || (problem?.kind === "denied" && problem.ofCluster === true)
    yield* lose(
      wasRefused
        ? `it has refused this node for ${time} (store_timeout): ${problem?.reason}`
        : `this node has not ${task} for ${time} (${problem?.reason ?? "it does not answer"}). ${backend.adviceOnLoss}`
    )
  })

  const pause = ({ kind }: StoreError) => {
    const sleep = Effect.sleep(timingOf(nodeTimeout).retry)
    return kind === "gone" ? Effect.zipRight(lose(`its agent has ended. ${backend.adviceOnLoss}`), sleep) : sleep
  }

  const deadline = Effect.fnUntraced(function* (task: string, problem: () => StoreError | undefined) {
    const began = clock.now()
    yield* clock.reach(() => began + Math.min(warnAfter, storeTimeout))
    if (storeTimeout > warnAfter && clock.now() - warnedAt > storeTimeout && !hasEnded()) {
      warnedAt = clock.now()
      const why = problem()?.reason ?? "it does not answer"
      yield* settings.warn(
        `waiting for the rendezvous store at ${backend.endpoint}, for up to ${formatDuration(storeTimeout)}: ${why}`
      )
    }
    yield* clock.reach(() => began + storeTimeout)
    yield* giveUp(task, problem())
    return yield* Effect.never
  })

  const retrying: StoreWaits["retrying"] = (task, call) =>
    Effect.suspend(() => {
      let problem: StoreError | undefined
      const attempt = Effect.tapError(call, (error) => {
        problem = error
        return pause(error)
      })
      return Effect.raceFirst(
        Effect.eventually(attempt),
        deadline(task, () => problem)
      )
    })

  return { failed, wasRefused: () => wasRefused, lose, giveUp, pause, deadline, retrying }
})
