import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type { SharedStack } from "../../../../services/Attempt.js"
import type { Inspected } from "../../../../services/WorkerGroup.js"
import { heartbeatOf } from "../../engine/intervals.js"
import { living, type RankState, rankNumbers, shareStacks } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"
import { type Facts, findBlockages, isInit } from "./blockages.js"
import { describeStall, desertionError, mismatchError, mismatchNotes, type Scene, stallError } from "./describe.js"
import { type Diagnosis, diagnose, mismatchOf, type Stall } from "./diagnose.js"
import { explain } from "./explain.js"
import { trackWaits } from "./facts.js"

/** Ranks report at different moments, so a proof must be this old, and seen twice, before it ends the attempt. */
const proofMillis = 1500

/** A healthy step may keep a rank waiting for its device, so it is asked what it waits for only after this long. */
const askMillis = 2000

/** A rank whose Python is shutting down gets this much longer, because its exit code is better evidence than a timeout. */
const exitMillis = 10_000

/** A deadlock that includes one of Regroup's own operations. The other rules excuse all its ranks, so this one must act. */
const isMixed = ({ cycle }: Stall) => cycle.some(({ wait }) => wait.served)

/** The ranks that need not be asked what they wait for: the counters show that they wait for a late rank. */
const explainedBy = (one: Diagnosis, facts: Facts): ReadonlyArray<number> =>
  one._tag === "Stall" &&
  one.cycle.length === 0 &&
  one.mismatch === undefined &&
  one.ranks.some((rank) => facts[rank]?.status !== "finished")
    ? [one.blockage, ...one.others].flatMap(({ calls, wait }) => (wait._tag === "Transfer" ? [] : [...calls.keys()]))
    : []

/**
 * Finds hangs in collectives that the supervisor does not serve itself, such as PyTorch's. It sleeps until a rank says
 * that it is blocked, and asks every rank afresh before it warns or fails.
 */
export const hangs = perAttempt((watch) => {
  const interval = Math.max(50, Math.min(400, heartbeatOf(watch.settings) / 2))
  const askAfter = Math.min(askMillis, 2 * heartbeatOf(watch.settings))
  const tracker = trackWaits(watch)
  /** When the ranks of each stall were last warned about. */
  const warnedAt = new Map<string, number>()
  let checking = false
  let anyFailed = false
  let provenBefore = false

  /** The ranks that were seen to wait in their own engine at the last check. A guess alone is not enough. */
  let blocked: ReadonlySet<number> = new Set()

  const isBlocked = (rank: number) => blocked.has(rank) && tracker.waiting.has(rank)

  const isExiting = (rank: number) =>
    watch.ranks[rank]?.position?.phase === "exiting" && watch.ranks[rank]?.exit === undefined

  const limitOf = (stall: Stall): { readonly timeout: Duration.Duration; readonly setting?: string } => {
    const { collectiveTimeout, initTimeout, progressTimeout } = watch.settings
    const late = () => (stall.ranks.length > 0 ? stall.ranks : [...stall.blockage.calls.keys()])
    const limit = (setting: Duration.Duration | "auto") => watch.limitFor(setting, () => ({ since: stall.since, late }))
    const own = { timeout: limit(isInit(stall.blockage.wait) ? initTimeout : collectiveTimeout) }
    if (!isMixed(stall)) return own
    return [
      { timeout: limit(collectiveTimeout), setting: "--collective-timeout (collectiveTimeout)" },
      { timeout: limit(progressTimeout), setting: "--progress-timeout (progressTimeout)" }
    ].reduce((first, other) => (Duration.lessThan(other.timeout, first.timeout) ? other : first), own)
  }

  const dueOf = (stall: Stall) => {
    const { ranks, since } = stall
    const limit = Duration.sum(limitOf(stall).timeout, ranks.some(isExiting) ? exitMillis : 0)
    return watch.due({ since, limit, warnedAfter: (warnedAt.get(ranks.join()) ?? since) - since })
  }

  const isFatal = (one: Diagnosis) => {
    if (one._tag === "Stall") return dueOf(one) === "expire"
    // A member that is about to arrive may show which of two calls is the odd one.
    const awaited = one._tag === "Mismatch" && one.blockage.missing.length > 0
    return provenBefore && watch.now() - one.since >= (awaited ? 2 : 1) * proofMillis
  }

  const needsWarning = (one: Diagnosis): one is Stall => one._tag === "Stall" && dueOf(one) === "warn"

  /** Puts first the stacks of the other threads that made the ranks' calls, unless they are shown already. */
  const withCallers = (stacks: ReadonlyArray<SharedStack>) => {
    const callers = watch.ranks.flatMap(({ position, rank }) =>
      (position?.threads ?? [])
        .map(
          ({ name, stack }) =>
            ({ _tag: "Inspected", rank, state: "sleeping", stack: `Thread ${name}:\n${stack}` }) as const
        )
        .filter(({ stack }) => !stacks.some((shown) => shown.stack.includes(stack)))
    )
    return [...shareStacks(callers), ...stacks]
  }

  const fail = (one: Diagnosis, scene: Scene) => {
    const withStacks = (seen: ReadonlyArray<Inspected>) => {
      if (one._tag === "Mismatch") return mismatchError(one)
      if (one._tag === "Desertion") return desertionError(one, scene)
      const { setting, timeout } = limitOf(one)
      return stallError(one, { ...scene, seen }, timeout, setting)
    }
    const mismatch = mismatchOf(one)
    const notes = mismatch === undefined ? [] : mismatchNotes(mismatch, scene)
    return watch.fail(withStacks(scene.seen), { withStacks, notes })
  }

  const warn = (stall: Stall, scene: Scene) => {
    warnedAt.set(stall.ranks.join(), watch.now())
    const stacks = withCallers(shareStacks(scene.seen))
    return watch.warn("hang", describeStall(stall, scene), { ranks: stall.ranks, stacks })
  }

  const act = (facts: Facts, seen: ReadonlyArray<Inspected>) => {
    // Once a rank has failed, the blame rule finds the cause.
    if (anyFailed) return Effect.void
    const scene: Scene = { facts, seen, now: watch.now(), ranks: watch.ranks }
    const found = diagnose(facts, scene.now)
    const fatal = found.find(isFatal)
    if (fatal !== undefined) return fail(fatal, scene)
    return Effect.forEach(found, (one) => (needsWarning(one) ? warn(one, scene) : Effect.void), { discard: true })
  }

  const checkLater = (after: number) => {
    checking = tracker.waiting.size + tracker.unread.size > 0
    provenBefore &&= checking
    if (checking) watch.alarm("hangs", watch.now() + after, check)
  }

  /** Reading its device's record can stop all of a rank's threads, so it is asked only if the diagnosis needs it. */
  const askUnread = (facts: Facts, found: ReadonlyArray<Diagnosis>) => {
    const explained = new Set(found.flatMap((one) => explainedBy(one, facts)))
    const isDue = (rank: number) => !explained.has(rank) && watch.now() - (facts[rank]?.since ?? 0) >= askAfter
    const ranks = [...tracker.unread].filter(isDue)
    for (const rank of ranks) tracker.unread.delete(rank)
    return ranks.length === 0 ? Effect.void : watch.send(ranks, { _tag: "StackRequest" })
  }

  const check: Effect.Effect<void> = Effect.suspend(() => {
    const facts = tracker.facts()
    const found = diagnose(facts, watch.now())
    blocked = new Set(findBlockages(facts).flatMap(({ calls, wait }) => (wait.served ? [] : [...calls.keys()])))
    if (!found.some((one) => isFatal(one) || needsWarning(one))) {
      provenBefore = found.some((one) => one._tag !== "Stall")
      checkLater(interval)
      return askUnread(facts, found)
    }
    const unanswered = tracker.mark()
    return watch.inspect(rankNumbers(living(watch.ranks)), (seen) => {
      checkLater(2 * interval)
      return act(tracker.facts(unanswered()), seen)
    })
  })

  const moved = (_: unknown, { rank }: RankState) => Effect.sync(() => tracker.moved(rank))

  return {
    said: {
      Position: (_, from) =>
        Effect.sync(() => {
          tracker.update(from)
          if (!checking) checkLater(0)
        }),
      Raised: ({ pid }, from) =>
        Effect.sync(() => {
          anyFailed ||= pid === from.started?.pid
        }),
      Report: moved,
      Join: moved,
      EndSave: moved
    },
    on: {
      Disconnected: ({ rank }) => Effect.sync(() => tracker.forget(rank)),
      Exited: ({ code, rank }) =>
        Effect.sync(() => {
          anyFailed ||= code !== 0
          tracker.forget(rank)
          tracker.moved(rank)
        })
    },
    explain: (casualties) => explain(watch, tracker, casualties),
    isBlocked,
    // Where every rank waits, waiting is no excuse.
    progressAt: (state) =>
      isBlocked(state.rank) && blocked.size < watch.ranks.length ? watch.now() : tracker.movedAt(state),
    conclude: (outcome) =>
      Effect.sync(() =>
        outcome._tag === "Failed" && outcome.stacks.length > 0
          ? { ...outcome, stacks: withCallers(outcome.stacks) }
          : outcome
      )
  }
})
