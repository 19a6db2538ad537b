import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import type { CollectiveError } from "../../errors/collective.js"
import type { Join, Operation } from "../../services/protocol/collective.js"
import { branchOf, type Caller, currentCaller, forksOf, isStarting, wasInterrupted } from "./branches.js"

/*
 * Rounds are matched by their order alone, so one call too many or too few would shift all later ones. This decides
 * whether running a call takes a new round, waits again for its old one, or leaves the order in doubt.
 */

type Name = Operation["_tag"]

/** What tells a call from the others that its rank runs at the same time. */
type Place = Pick<typeof Join.Type, "overtakes" | "branch" | "again">

/** A round that a call has taken. It outlives an interruption. */
interface Taken<A, R> {
  /** It may be run again, and goes on where it was interrupted. */
  readonly result: Effect.Effect<A, CollectiveError, R>
  /** Why it may not, if the call might now give another value than it gave then. */
  readonly whyNotRetried: Effect.Effect<string | undefined, CollectiveError, R>
  /** Whether the round needs nothing more of this rank, and has no error for it. */
  readonly canBeLeft: () => boolean
}

/** Checks the call's value and takes a round. It gives the round to `took` in the very step in which it takes it. */
export type Take<A, R> = (place: Place, took: (round: Taken<A, R>) => void) => Effect.Effect<void, CollectiveError, R>

/** Makes a call's Effect. Two calls of one `kind` would match, if two ranks ran them in opposite orders. */
export type MakeCall = <A, R>(name: Name, kind: string, take: Take<A, R>) => Effect.Effect<A, CollectiveError, R>

/** A call's Effect, and how many fibers its creator had forked when it made it. */
interface Call {
  readonly kind: string
  readonly forks: number
  runs: number
}

/** Calls that one fiber made before any of them ran, such as the arguments of `Effect.all`. Their order is known. */
interface Batch {
  readonly creator: Caller | undefined
  readonly calls: Array<Call>
}

/** One round's worth of a call. */
interface Run<A = unknown, R = unknown> {
  readonly name: Name
  readonly call: Call
  readonly fiber: Caller
  readonly place: () => Place
  round: Taken<A, R> | undefined
  joining: boolean
  /** Made only if a later run has to wait until this one has joined. */
  joined: Effect.Latch | undefined
}

/** How far back in its batch a call looks for those that it overtakes, so that a huge batch stays cheap. */
const lookBack = 64

const stopJoining = (run: Run) => {
  run.joining = false
  run.joined?.unsafeOpen()
}

/** A call that has not run may only have been dropped. It counts if it could be waiting in another fiber. */
const countOvertaken = ({ calls, creator }: Batch, index: number, call: Call, fiber: Caller) => {
  if (index === 0) return 0
  const forks = fiber === creator ? forksOf(fiber) : Number.POSITIVE_INFINITY
  const earlier = calls.slice(Math.max(0, index - lookBack), index)
  const count = earlier.filter((other) => other.kind === call.kind && other.runs <= call.runs && other.forks < forks)
  return count.length
}

/** For one rank's calls on one group. `outOfStep` must close the group. */
export const makeCallOrder = (
  outOfStep: (name: Name, reason: string) => Effect.Effect<never, CollectiveError>
): MakeCall => {
  const running: Array<Run> = []
  const interrupted = new Set<Run>()
  const used = new Set<Name>()
  let newest: Batch | undefined
  let started = 0
  /** Who began the last call. */
  let latest: Caller | undefined
  /** Who finished the last call, and the kinds of those that it has finished in a row. */
  let finisher: { readonly fiber: Caller; readonly kinds: Set<string> } | undefined

  return <A, R>(name: Name, kind: string, take: Take<A, R>) => {
    const creator = currentCaller()
    if (newest === undefined || newest.creator !== creator) newest = { creator, calls: [] }
    const batch = newest
    const call = { kind, forks: forksOf(creator), runs: 0 }
    // A barrier has no value to mix up.
    const hasValue = name !== "barrier"
    const index = hasValue ? batch.calls.push(call) - 1 : 0
    const toRetry: Array<Run<A, R>> = []
    let last: { readonly fiber: Caller; readonly started: number } | undefined

    /** Gives the run, or why this rank's place in the order is in doubt. */
    const start = (fiber: Caller): Run<A, R> | string => {
      newest = undefined
      const retried = toRetry.shift()
      if (retried !== undefined && interrupted.delete(retried)) return retried
      for (const other of interrupted) {
        // A retry begins with a call that has been made before. Any other shows that the worker has moved on.
        if (!used.has(name) && other.round?.canBeLeft()) interrupted.delete(other)
        else return `its last ${other.name} was interrupted, and only running that same Effect again can finish it`
      }
      // Other calls since then may be parts of the same retried block, or its siblings. Its creator's are not.
      const movedOn =
        last?.started !== started && latest === creator && creator !== undefined && !wasInterrupted(creator)
      if (hasValue && last !== undefined && !movedOn && last.fiber !== fiber && wasInterrupted(last.fiber)) {
        return "it is run again after an interruption, but it had already finished"
      }
      const overtaken = countOvertaken(batch, index, call, fiber)
      // This may be a retry or the next step of a loop. Either is right only if every rank does the same.
      const again =
        (finisher?.fiber !== fiber && finisher?.kinds.has(kind) && wasInterrupted(finisher.fiber)) || undefined
      const twins = running.filter((other) => other.call === call)
      const place = () => {
        if (!hasValue) return {}
        const branch = branchOf(fiber)
        // An Effect that races itself takes two rounds, perhaps on this rank alone.
        const raced = twins.filter((twin) => branchOf(twin.fiber)?.item === branch?.item).length
        return { overtakes: overtaken + raced || undefined, branch, again }
      }
      used.add(name)
      call.runs++
      last = { fiber, started: ++started }
      latest = fiber
      return { name, call, fiber, place, round: undefined, joining: true, joined: undefined }
    }

    const finish = (run: Run<A, R>): Effect.Effect<A, CollectiveError, R> => {
      const { round } = run
      if (round !== undefined) {
        return Effect.flatMap(round.whyNotRetried, (why) => (why === undefined ? round.result : outOfStep(name, why)))
      }
      const taking = take(run.place(), (round) => {
        run.round = round
        stopJoining(run)
      })
      return Effect.flatMap(taking, () => run.round?.result ?? Effect.dieMessage("a call took no round"))
    }

    return Effect.uninterruptibleMask((restore) =>
      Effect.withFiberRuntime<A, CollectiveError, R>((fiber) => {
        const caller = currentCaller() ?? fiber
        const run = start(caller)
        if (typeof run === "string") return outOfStep(name, run)
        // A Schema may take its time, and calls must still join in the order in which they began.
        const ahead = running.findLast((other) => other.joining)
        if (ahead !== undefined) ahead.joined ??= Effect.unsafeMakeLatch()
        run.joining = run.round === undefined
        run.joined = undefined
        running.push(run)
        const finishing = isStarting(caller) ? Effect.flatMap(Effect.yieldNow(), () => finish(run)) : finish(run)
        const work = ahead?.joined === undefined ? finishing : ahead.joined.whenOpen(finishing)
        return Effect.flatMap(Effect.exit(restore(work)), (exit) => {
          running.splice(running.indexOf(run), 1)
          stopJoining(run)
          if (Exit.isInterrupted(exit)) {
            interrupted.add(run)
            toRetry.push(run)
          } else if (Exit.isFailure(exit)) {
            call.runs--
            last = undefined
            finisher = undefined
          } else {
            if (finisher?.fiber !== caller) finisher = { fiber: caller, kinds: new Set() }
            finisher.kinds.add(kind)
          }
          return exit
        })
      })
    )
  }
}
