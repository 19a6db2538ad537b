import * as Effect from "effect/Effect"
import {
  BroadcastCollectiveTimeoutError,
  CollectiveAbortedError,
  CollectiveMismatchError,
  CollectiveTimeoutError,
  CollectiveUsageError
} from "../../../../errors/collective.js"
import { formatRanks, ranksThat } from "../../../../errors/format.js"
import type { RankState } from "../../engine/ranks.js"
import { perAttempt } from "../../engine/rule.js"
import { deserted } from "../blame/evidence.js"
import { watchLateRanks } from "./lateRanks.js"
import {
  describeRound,
  destroyedBy,
  type Group,
  holdingUp,
  makeRounds,
  minorityOf,
  missingFrom,
  type Round
} from "./rounds.js"

/** Two calls that differ do not show which is the odd one, so ranks that are about to arrive get this long. */
const mismatchMillis = 250

/** Fibers get turns of the scheduler instead, so that the failure needs no time to pass. */
const mismatchTurns = Effect.repeatN(Effect.yieldNow(), 50)

const mismatch = (round: number, operations: CollectiveMismatchError["operations"]) =>
  new CollectiveMismatchError({ ranks: minorityOf(operations), round, operations })

/** A rank that is starting up, or in a section, is held to the deadline of that phase instead. */
const isExcused = (state: RankState | undefined) =>
  state !== undefined && (state.sections > 0 || (state.started?.mustBeReady === true && !state.ready))

/** Serves the ranks' collectives, and names those that hold one up. */
export const collectives = perAttempt((watch) => {
  const rounds = makeRounds(watch.ranks.length)
  const waits = watch.ranks.map(() => ({ open: 0, releasedAt: 0 }))
  const finished = new Set<RankState>()
  const mismatched = new Set<Round>()
  /** For a rank whose round was aborted because a peer lost its place in the order of calls: that peer's error. */
  const abortedFor = new Map<number, CollectiveUsageError>()

  const keyOf = (round: Round) => `round ${round.group.id} ${round.number}`

  const release = (round: Round) => {
    const now = watch.now()
    watch.cancel(keyOf(round))
    for (const rank of round.arrivals.keys()) {
      const wait = waits[rank]
      if (wait !== undefined) Object.assign(wait, { open: wait.open - 1, releasedAt: now })
    }
  }

  /** Time counts only while a rank at the end of the chain is neither excused nor finishing other rounds or PyTorch's. */
  const lateness = (round: Round) => {
    const now = watch.now()
    const { deadlock, ranks } = holdingUp(round, rounds.pending())
    const stalls = ranks.map((rank) => {
      const state = watch.ranks[rank]
      const excused = isExcused(state) || watch.isBlocked(rank)
      const busyAt = excused
        ? now
        : Math.max(state?.leftSectionAt ?? 0, state?.position?.movedAt ?? 0, waits[rank]?.releasedAt ?? 0)
      return { rank, since: Math.max(round.openedAt, busyAt) }
    })
    const since = stalls.reduce((oldest, stall) => Math.min(oldest, stall.since), now)
    // A rank that was still at work late in the wait is not to blame for it.
    const stalled = stalls.filter((stall) => stall.since <= (since + now) / 2)
    const culprits = stalled.map(({ rank }) => rank)
    const missingRanks = missingFrom(round)
    const hint = deadlock
      ? `${formatRanks(culprits)} wait for one another, in a deadlock`
      : missingRanks.every((rank) => ranks.includes(rank))
        ? undefined
        : `the waits end at ${formatRanks(culprits)}`
    const waitingRanks = [...round.arrivals.keys()].sort((a, b) => a - b)
    const elapsed = watch.elapsed(round.openedAt)
    return {
      since,
      facts: { ranks: culprits, missingRanks, waitingRanks, operation: describeRound(round), elapsed, hint }
    }
  }

  const watchRound = (round: Round) =>
    watchLateRanks(watch, {
      key: keyOf(round),
      since: round.openedAt,
      lateness: () => lateness(round),
      Timeout: round.operation._tag === "broadcast" ? BroadcastCollectiveTimeoutError : CollectiveTimeoutError
    })

  const failIfDeserted = (round: Round) => {
    for (const rank of finished) {
      if (round.arrivals.has(rank.rank) || !round.group.members.includes(rank.rank)) continue
      const hint = `${ranksThat([...round.arrivals.keys()], "is", "are")} waiting in ${describeRound(round)}`
      return watch.fail(deserted(rank, hint))
    }
    return Effect.void
  }

  const finish = (rank: RankState | undefined) => {
    if (rank !== undefined) finished.add(rank)
    return Effect.forEach(rounds.pending(), failIfDeserted, { discard: true })
  }

  const failMismatched = (round: Round, from: number) => {
    const fail = Effect.suspend(() => {
      const calls = [...round.arrivals].map(([rank, { call }]) => ({ rank, operation: call }))
      const operations = calls.sort((a, b) => a.rank - b.rank)
      // A rank that makes its calls one by one has kept to the order, even if it is in the minority.
      const concurrent = operations.flatMap(({ rank }) => (round.arrivals.get(rank)?.concurrent ? [rank] : []))
      const ranks = concurrent.length > 0 && concurrent.length < calls.length ? concurrent : minorityOf(operations)
      return watch.fail(new CollectiveMismatchError({ ranks, round: round.number, operations }))
    })
    if (round.arrivals.size === round.group.members.length) return fail
    if (watch.ranks[from]?.started?.pid === undefined) {
      if (mismatched.has(round)) return Effect.void
      mismatched.add(round)
      return watch.background(mismatchTurns, () => fail)
    }
    return Effect.sync(() => watch.alarm(keyOf(round), watch.now() + mismatchMillis, fail))
  }

  const abort = (ranks: ReadonlyArray<number>, group: Group, round: number) => {
    const { fault } = group
    if (fault !== undefined) for (const rank of ranks) abortedFor.set(rank, fault)
    const error = new CollectiveAbortedError({ ranks: fault?.ranks ?? [], reason: destroyedBy(group) })
    return watch.send(ranks, { _tag: "Refuse", group: group.name, round, error })
  }

  return {
    said: {
      OpenGroup: ({ group, ranks }, { rank }) => {
        const other = rounds.open(rank, group, ranks)
        if (other === undefined) return Effect.void
        const call = (members: ReadonlyArray<number>) => `subgroup "${group}" of ${formatRanks(members)}`
        const theirs = [...other.joined.keys()].map((rank) => ({ rank, operation: call(other.members) }))
        return watch.fail(mismatch(0, [...theirs, { rank, operation: call(ranks) }]))
      },
      CloseGroup: ({ error, group }, { rank }) =>
        Effect.forEach(
          rounds.close(rank, group, error),
          (round) => {
            release(round)
            return abort([...round.arrivals.keys()], round.group, round.number)
          },
          { discard: true }
        ),
      Join: (message, { rank }) => {
        const { group, round: number } = message
        const step = rounds.join(rank, message, watch.now())
        if (step._tag === "Aborted") return abort([rank], step.group, number)
        if (step._tag === "Misused") {
          const error = new CollectiveUsageError({
            ranks: [rank],
            operation: message.operation._tag,
            reason: step.reason
          })
          return watch.send([rank], { _tag: "Refuse", group, round: number, error })
        }
        const { round } = step
        const wait = waits[rank]
        if (wait !== undefined) wait.open++
        if (step._tag === "Mismatched") return failMismatched(round, rank)
        if (step._tag === "Complete") {
          release(round)
          return watch.send(round.group.members, { _tag: "Release", group, round: number, payloads: step.payloads })
        }
        if (round.arrivals.size > 1) return Effect.void
        watchRound(round)
        return failIfDeserted(round)
      },
      Ready: (_, { rank }) => Effect.sync(() => Object.assign(waits[rank] ?? {}, { releasedAt: watch.now() })),
      Done: (_, from) => finish(from)
    },
    on: { Exited: ({ code, rank }) => (code === 0 ? finish(watch.ranks[rank]) : Effect.void) },
    explain: ({ ranks }) => {
      const [error] = ranks.flatMap((rank) => abortedFor.get(rank) ?? [])
      return error && { error }
    },
    served: () =>
      rounds.pending().map((round) => ({
        operation: `Regroup's ${describeRound(round)}`,
        waiting: [...round.arrivals.keys()],
        missing: missingFrom(round)
      })),
    progressAt: ({ rank }) => (waits[rank]?.open ? watch.now() : (waits[rank]?.releasedAt ?? 0))
  }
})
