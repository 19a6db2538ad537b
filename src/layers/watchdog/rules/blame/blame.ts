import * as Effect from "effect/Effect"
import type { JobError } from "../../../../errors/job.js"
import { type Exception, isLoadFailure } from "../../../../errors/signatures.js"
import { traitsOf } from "../../../../errors/traits.js"
import { living, rankNumbers } from "../../engine/ranks.js"
import { type FailOptions, perAttempt } from "../../engine/rule.js"
import { markIfStranded } from "./casualties.js"
import { type Evidence, exitCodeOf, followsFromChange, leftEarly, mergeAlike, ofExit, ofUncaught } from "./evidence.js"

/** How long to wait for a cause, once a rank has failed only because of a peer. */
const patienceMillis = 3000

/** How long to wait for more reports after the first cause. Every wait ends early once all ranks have been heard from. */
const settlingMillis = (error: JobError): number => {
  // Ranks that fail alike are named together.
  if (error._tag === "UserExceptionWithTraceback") return isLoadFailure(error.summary) ? 1500 : 30
  // A scheduler signals the ranks and the supervisor in no fixed order, and that is no failure.
  return error._tag === "WorkerExitedError" && (error.signal === "SIGTERM" || error.code === 143) ? 200 : 0
}

/** Tells the rank that caused a failure from the ranks that fell because of it. */
export const blame = perAttempt((watch) => {
  const failures = new Map<number, Evidence>()
  /** Exceptions of processes behind a wrapper, which may carry on. */
  const wrapped = new Map<number, Exception>()
  const unheard = new Set(rankNumbers(watch.ranks))
  let cause: Evidence | undefined
  let firstAt = 0
  let timeout: Evidence["timeout"]
  /** `patienceMillis` is over, and the verdict waits only for a rank that closed its group. */
  let overtime = false
  /** The survivors have said where they are. */
  let inspected = false

  const fail = (error: JobError, options?: FailOptions) => {
    const code = exitCodeOf(error)
    if (code === undefined || !watch.settings.fatalExitCodes.includes(code)) return watch.fail(error, options)
    return watch.fail(error, {
      ...options,
      retry: "never",
      notes: [...(options?.notes ?? []), `Exit code ${code} is one of --fatal-exit-codes.`]
    })
  }

  const explanation = () => watch.explain({ ranks: [...failures.keys()], since: firstAt, timeout })

  /** A peer that is late will report no failure of its own, so there is no point in waiting for it. */
  const failIfExplained = Effect.suspend(() => {
    const found = cause === undefined && inspected && timeout !== undefined ? explanation() : undefined
    return found === undefined || found.patience !== undefined ? Effect.void : fail(found.error, found)
  })

  const survivors = () => living(watch.ranks).filter(({ rank }) => !failures.has(rank))

  /** Only casualties have reported. This tries the remaining evidence, from the strongest to the weakest. */
  const failWithoutCause = (first: Evidence) => {
    for (const rank of survivors()) {
      const exception = wrapped.get(rank.rank)
      const evidence = exception && ofUncaught(rank, exception, 1)
      if (evidence?.casualty === false) return fail(evidence.error)
    }
    const found = explanation()
    if (found !== undefined) {
      const until = firstAt + (found.patience ?? 0)
      if (unheard.size === 0 || watch.now() >= until) return fail(found.error, found)
      overtime = true
      return Effect.sync(() => watch.alarm("blame", until, conclude))
    }
    const finished = watch.ranks.find(({ exit, rank }) => exit?.code === 0 && !failures.has(rank))
    if (finished !== undefined && !traitsOf(first.error).isCasualty) return fail(leftEarly(finished))
    const notes = ["This error follows from a peer that was gone or late, but no peer reported a cause."]
    return fail(first.error, { notes, withStacks: () => first.error })
  }

  const conclude: Effect.Effect<void> = Effect.suspend(() => {
    if (cause !== undefined)
      return fail(mergeAlike(cause, failures.values()), { notes: cause.note ? [cause.note] : [] })
    const [first] = failures.values()
    return first === undefined ? Effect.void : failWithoutCause(first)
  })

  const heardFrom = (rank: number) =>
    unheard.delete(rank) && (unheard.size === 0 || overtime) ? conclude : failIfExplained

  const weigh = Effect.fnUntraced(function* (evidence: Evidence) {
    if (failures.has(evidence.rank)) return
    failures.set(evidence.rank, evidence)
    timeout ??= evidence.timeout
    if (cause === undefined && !evidence.casualty) {
      cause = evidence
      const settling = watch.ranks[evidence.rank]?.started?.pid === undefined ? 0 : settlingMillis(evidence.error)
      if (settling === 0) return yield* conclude
      watch.alarm("blame", watch.now() + settling, conclude)
      if (evidence.error._tag === "WorkerExitedError") return
    } else if (failures.size === 1) {
      firstAt = watch.now()
      watch.alarm("blame", firstAt + patienceMillis, conclude)
      yield* watch.inspect(rankNumbers(survivors()), () => {
        inspected = true
        return failIfExplained
      })
    }
    if (cause?.error._tag !== "WorkerExitedError") yield* heardFrom(evidence.rank)
  })

  return {
    said: {
      Fail: ({ error, retry }, { outlivedPeer, rank }) => {
        // The peer's loss has been paid for, in an earlier attempt.
        const free = outlivedPeer && followsFromChange(error)
        if (traitsOf(error).isCasualty && !free) return weigh({ rank, error, casualty: true })
        return cause === undefined
          ? watch.fail(error, { retry: !retry ? "never" : free ? "free" : "policy" })
          : Effect.void
      },
      Raised: (exception, from) =>
        exception.pid === from.started?.pid
          ? weigh(markIfStranded(ofUncaught(from, exception, 1), from, watch.ranks))
          : Effect.sync(() => void wrapped.set(from.rank, exception)),
      // A wrapper has started another program, so it carried on after the last one's exception.
      Hello: (_, { rank }) => Effect.sync(() => void wrapped.delete(rank))
    },
    on: {
      Exited: (exit) => {
        const from = watch.ranks[exit.rank]
        if (from === undefined || exit.code === 0) return heardFrom(exit.rank)
        return weigh(markIfStranded(ofExit(from, exit, wrapped.get(exit.rank)), from, watch.ranks))
      }
    }
  }
})
