import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { formatRanks } from "../../../../errors/format.js"
import type { SharedStack } from "../../../../services/Attempt.js"
import type { Inspected } from "../../../../services/WorkerGroup.js"
import { living, rankNumbers, shareStacks } from "../../engine/ranks.js"
import type { MakeRule, RankState } from "../../engine/rule.js"
import { heartbeatOf } from "../deadlines/liveness.js"
import { type Facts, findBlockages, isInit } from "./blockages.js"
import { describeStall, desertionError, mismatchError, mismatchNotes, type Scene, stallError } from "./describe.js"
import { type Diagnosis, diagnose, mismatchOf, type Stall } from "./diagnose.js"
import { explain } from "./explain.js"
import { makePositions } from "./facts.js"

/** Ranks report at different moments, so a proof must be this old, and seen twice, before it ends the attempt. */
const proofMillis = 1500

/** A healthy step may keep a rank waiting for its device, so it is asked what it waits for only after this long. */
const askMillis = 2000

/** A rank whose Python is shutting down is not late but leaving, and its exit code is worth this much of a wait. */
const exitMillis = 10_000

/** A deadlock that takes in one of Regroup's own operations, whose rule excuses its ranks from every deadline. */
const isMixed = ({ cycle }: Stall) => cycle.some(({ wait }) => wait.served)

/** The ranks of which the counters alone say enough: they wait for a rank that is late. */
const explainedBy = (one: Diagnosis, facts: Facts): ReadonlyArray<number> =>
  one._tag === "Stall" &&
  one.cycle.length === 0 &&
  one.mismatch === undefined &&
  one.ranks.some((rank) => facts[rank]?.status !== "finished")
    ? [one.blockage, ...one.others].flatMap(({ calls, wait }) => (wait._tag === "Transfer" ? [] : [...calls.keys()]))
    : []

/**
 * Finds hangs in collectives that the supervisor does not serve itself, such as PyTorch's. It sleeps until a rank says
 * that it is blocked, and asks every rank afresh before it warns or fails. One of these serves all of a job's attempts.
 */
export const makeHangs = (): MakeRule => {
  let warnedOfProbe = false

  return (watch) =>
    Effect.sync(() => {
      const { collectiveTimeout, hangWarn, initTimeout, progressTimeout } = watch.settings
      const attempt = watch.attempt.number
      const interval = Math.max(50, Math.min(400, heartbeatOf(watch.settings) / 2))
      const askAfter = Math.min(askMillis, 2 * heartbeatOf(watch.settings))
      const positions = makePositions(watch)
      /** When the ranks of each stall were last warned about. */
      const warnedAt = new Map<string, number>()
      let checking = false
      let fallen = false
      let provenBefore = false

      /** The ranks that were seen to wait in their own engine at the last check. A guess alone is not enough. */
      let blocked: ReadonlySet<number> = new Set()

      const isBlocked = (rank: number) => blocked.has(rank) && positions.waiting.has(rank)

      const isExiting = (rank: number) =>
        positions.of(rank)?.phase === "exiting" && watch.ranks[rank]?.exit === undefined

      const limitOf = (stall: Stall): { readonly timeout: Duration.Duration; readonly setting?: string } => {
        const own = { timeout: isInit(stall.blockage.wait) ? initTimeout : collectiveTimeout }
        if (!isMixed(stall)) return own
        return [
          { timeout: collectiveTimeout, setting: "--collective-timeout (collectiveTimeout)" },
          { timeout: progressTimeout, setting: "--progress-timeout (progressTimeout)" }
        ].reduce((first, other) => (Duration.lessThan(other.timeout, first.timeout) ? other : first), own)
      }

      const isFatal = (one: Diagnosis) => {
        const age = watch.now() - one.since
        if (one._tag === "Stall") {
          return age >= Duration.toMillis(limitOf(one).timeout) + (one.ranks.some(isExiting) ? exitMillis : 0)
        }
        // A member that is about to arrive may show which of two calls is the odd one.
        const awaited = one._tag === "Mismatch" && one.blockage.missing.length > 0
        return provenBefore && age >= (awaited ? 2 : 1) * proofMillis
      }

      /** A warning comes at `hangWarn`, and again each time that the stall has doubled. */
      const isNews = (one: Diagnosis): one is Stall => {
        const warnedAfter = (warnedAt.get(one.ranks.join()) ?? one.since) - one.since
        return (
          one._tag === "Stall" && watch.now() - one.since >= Math.max(Duration.toMillis(hangWarn), 2 * warnedAfter, 1)
        )
      }

      /** Puts first the stacks of the other threads that made the ranks' calls, unless they are shown already. */
      const withCallers = (stacks: ReadonlyArray<SharedStack>) => {
        const callers = watch.ranks.flatMap(({ rank }) =>
          (positions.of(rank)?.threads ?? [])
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
          if (one._tag === "Desertion") return desertionError(one, watch.ranks, scene)
          const { setting, timeout } = limitOf(one)
          return stallError(one, { ...scene, seen }, timeout, setting)
        }
        const mismatch = mismatchOf(one)
        const notes = mismatch === undefined ? [] : mismatchNotes(mismatch, scene)
        return watch.fail(withStacks(scene.seen), { withStacks, notes })
      }

      const warn = (stall: Stall, scene: Scene) => {
        warnedAt.set(stall.ranks.join(), watch.now())
        const { ranks } = stall
        const message = describeStall(stall, scene)
        const stacks = withCallers(shareStacks(scene.seen))
        return watch.record({ _tag: "Notice", level: "warning", topic: "hang", message, attempt, ranks, stacks })
      }

      const act = (facts: Facts, seen: ReadonlyArray<Inspected>) => {
        // Once a rank has failed, the blame rule finds the cause.
        if (fallen) return Effect.void
        const scene: Scene = { facts, seen, now: watch.now(), positionOf: positions.of }
        const found = diagnose(facts, scene.now)
        const fatal = found.find(isFatal)
        if (fatal !== undefined) return fail(fatal, scene)
        return Effect.forEach(found, (one) => (isNews(one) ? warn(one, scene) : Effect.void), { discard: true })
      }

      const checkLater = (after: number) => {
        checking = positions.waiting.size + positions.unread.size > 0
        provenBefore &&= checking
        if (checking) watch.alarm("hangs", watch.now() + after, check)
      }

      /** Reading its device's record can stop all of a rank's threads, so it is spared that while nothing hangs on it. */
      const askUnread = (facts: Facts, found: ReadonlyArray<Diagnosis>) => {
        const explained = new Set(found.flatMap((one) => explainedBy(one, facts)))
        const isDue = (rank: number) => !explained.has(rank) && watch.now() - (facts[rank]?.since ?? 0) >= askAfter
        const ranks = [...positions.unread].filter(isDue)
        for (const rank of ranks) positions.unread.delete(rank)
        return ranks.length === 0 ? Effect.void : watch.send(ranks, { _tag: "StackRequest" })
      }

      const check: Effect.Effect<void> = Effect.suspend(() => {
        const facts = positions.facts()
        const found = diagnose(facts, watch.now())
        blocked = new Set(findBlockages(facts).flatMap(({ calls, wait }) => (wait.served ? [] : [...calls.keys()])))
        if (!found.some((one) => isFatal(one) || isNews(one))) {
          provenBefore = found.some((one) => one._tag !== "Stall")
          checkLater(interval)
          return askUnread(facts, found)
        }
        const unanswered = positions.mark()
        return watch.inspect(rankNumbers(living(watch.ranks)), (seen) => {
          checkLater(2 * interval)
          return act(positions.facts(unanswered()), seen)
        })
      })

      const moved = (_: unknown, { rank }: RankState) => Effect.sync(() => positions.moved(rank))

      return {
        said: {
          Position: (position, { rank }) =>
            Effect.sync(() => {
              positions.update(rank, position)
              if (!checking) checkLater(0)
            }),
          Raised: ({ pid }, from) =>
            Effect.sync(() => {
              fallen ||= pid === from.started?.pid
            }),
          Report: moved,
          Join: moved,
          EndSave: moved,
          Degraded: ({ reason }, { rank }) => {
            if (warnedOfProbe) return Effect.void
            warnedOfProbe = true
            const message = `in ${formatRanks([rank])}, ${reason.slice(0, 500)}; the job runs on`
            return watch.record({ _tag: "Notice", level: "warning", topic: "probe", message, attempt })
          }
        },
        on: {
          Disconnected: ({ rank }) => Effect.sync(() => positions.forget(rank)),
          Exited: ({ code, rank }) =>
            Effect.sync(() => {
              fallen ||= code !== 0
              positions.forget(rank)
              positions.moved(rank)
            })
        },
        explain: (casualties) => explain(watch, positions, casualties),
        isBlocked,
        // Where every rank waits, waiting is no excuse.
        progressAt: ({ rank }) =>
          isBlocked(rank) && blocked.size < watch.ranks.length ? watch.now() : positions.movedAt(rank),
        conclude: (outcome) =>
          Effect.sync(() =>
            outcome._tag === "Failed" && outcome.stacks.length > 0
              ? { ...outcome, stacks: withCallers(outcome.stacks) }
              : outcome
          )
      }
    })
}
