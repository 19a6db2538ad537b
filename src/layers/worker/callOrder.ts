import * as Cause from "effect/Cause"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Fiber from "effect/Fiber"
import * as FiberRef from "effect/FiberRef"
import * as Option from "effect/Option"
import type { CollectiveError } from "../../errors/collective.js"

/*
 * Rounds are matched by their order alone, so one call too many or too few would shift all later ones. This decides
 * whether running a call takes a new round, waits again for its old one, or leaves the order in doubt.
 */

type AnyFiber = Fiber.RuntimeFiber<unknown, unknown>

/** A call whose value has been checked and encoded. */
export interface Prepared<A, R> {
  readonly payload: string | undefined
  /** Takes a round, and in the same step gives `joined` an Effect of its result, which may be run any number of times. */
  readonly join: (
    position: number | undefined,
    joined: (result: Effect.Effect<A, CollectiveError, R>) => void
  ) => Effect.Effect<void, CollectiveError>
}

/** Calls that were created in one step of a fiber, as the arguments of `Effect.all` are. Their order is known. */
interface Batch {
  readonly creator: AnyFiber | undefined
  readonly step: number | undefined
  readonly calls: Array<{ readonly kind: string; runs: number }>
}

/** One round's worth of a call. It outlives an interruption. */
interface Run {
  readonly name: string
  /** Set if it was forked, and so may run beside the others of that batch. */
  readonly batch: Batch | undefined
  readonly position: number | undefined
  joining: boolean
  /** Made only if a later run has to wait until this one has joined. */
  joined: Effect.Latch | undefined
}

interface Unfinished<A, R> extends Run {
  payload: string | undefined
  result: Effect.Effect<A, CollectiveError, R> | undefined
}

/** Makes a call's Effect. Two calls of one `kind` would match, if two ranks ran them in opposite orders. */
export type MakeCall = <A, R>(
  name: string,
  kind: string,
  prepare: Effect.Effect<Prepared<A, R>, CollectiveError, R>
) => Effect.Effect<A, CollectiveError, R>

const wasInterrupted = (fiber: AnyFiber) => !Cause.isEmpty(fiber.getFiberRef(FiberRef.interruptedCause))

const stopJoining = (run: Run) => {
  run.joining = false
  run.joined?.unsafeOpen()
}

/** For one rank's calls on one group. `outOfStep` must close the group. */
export const makeCallOrder = (
  outOfStep: (name: string, reason: string) => Effect.Effect<never, CollectiveError>
): MakeCall => {
  const running: Array<Run> = []
  const interrupted = new Set<Run>()
  let newest: Batch | undefined
  let started = 0

  const currentBatch = (): Batch => {
    const creator = Option.getOrUndefined(Fiber.getCurrentFiber())
    const step = creator?.currentOpCount
    if (newest === undefined || newest.creator !== creator || newest.step !== step) {
      newest = { creator, step, calls: [] }
    }
    return newest
  }

  return <A, R>(name: string, kind: string, prepare: Effect.Effect<Prepared<A, R>, CollectiveError, R>) => {
    const batch = currentBatch()
    const call = { kind, runs: 0 }
    const index = batch.calls.push(call) - 1
    const toRetry: Array<Unfinished<A, R>> = []
    let last: { readonly fiber: AnyFiber; readonly started: number } | undefined

    /** Gives the run, or why this rank's place in the order is in doubt. */
    const start = (fiber: AnyFiber): Unfinished<A, R> | string => {
      newest = undefined
      const retried = toRetry.shift()
      if (retried !== undefined) {
        interrupted.delete(retried)
        return retried
      }
      for (const other of interrupted) {
        return `its last ${other.name} was interrupted, and only running that same Effect again can finish it`
      }
      // A race may discard a value that had just arrived. A barrier has none, and is often run again on purpose.
      if (name !== "barrier" && last?.started === started && last.fiber !== fiber && wasInterrupted(last.fiber)) {
        return "it is run again after an interruption, but it had already finished"
      }
      const forked = fiber === batch.creator ? undefined : batch
      const beside = running.find((other) => forked === undefined || other.batch !== forked)
      if (beside !== undefined) return `its last ${beside.name} is still running, in another fiber`
      const overtakes = (other: typeof call, at: number) => at < index && other.kind === kind && other.runs <= call.runs
      const concurrent = running.length > 0 || forked?.calls.some(overtakes)
      const position = concurrent ? index + 1 : undefined
      call.runs++
      last = { fiber, started: ++started }
      return { name, batch: forked, position, joining: true, joined: undefined, payload: undefined, result: undefined }
    }

    const finish = (run: Unfinished<A, R>) =>
      Effect.flatMap(prepare, ({ join, payload }): Effect.Effect<A, CollectiveError, R> => {
        if (run.result !== undefined) {
          return payload === run.payload ? run.result : outOfStep(name, "it is retried with another value")
        }
        const joining = join(run.position, (result) => {
          run.payload = payload
          run.result = result
          stopJoining(run)
        })
        return Effect.flatMap(joining, () => run.result ?? Effect.dieMessage("a call took no round"))
      })

    return Effect.uninterruptibleMask((restore) =>
      Effect.withFiberRuntime<A, CollectiveError, R>((fiber) => {
        const run = start(fiber)
        if (typeof run === "string") return outOfStep(name, run)
        const ahead = running.findLast((other) => other.joining)
        if (ahead !== undefined) ahead.joined ??= Effect.unsafeMakeLatch()
        running.push(run)
        const work = ahead?.joined === undefined ? finish(run) : ahead.joined.whenOpen(finish(run))
        return Effect.flatMap(Effect.exit(restore(work)), (exit) => {
          running.splice(running.indexOf(run), 1)
          stopJoining(run)
          if (Exit.isInterrupted(exit)) {
            interrupted.add(run)
            toRetry.push(run)
          } else if (Exit.isFailure(exit)) last = undefined
          return exit
        })
      })
    )
  }
}
