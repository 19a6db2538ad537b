import * as Effect from "effect/Effect"
import {
  BroadcastCollectiveTimeoutError,
  CollectiveAbortedError,
  CollectiveMismatchError,
  CollectiveTimeoutError,
  CollectiveUsageError
} from "../../../../errors/collective.js"
import { formatRanks, ranksThat } from "../../../../errors/format.js"
import { type RankState, rankNumbers } from "../../engine/ranks.js"
import type { JobRule, Rule, Watch } from "../../engine/rule.js"
import { deserted } from "../blame/evidence.js"
import { type Call, disagreement, minorityOf } from "./calls.js"
import type { Group, Round } from "./groups.js"
import { watchLateRanks } from "./lateRanks.js"
import { describeRound, holdingUp, makeRounds, missingFrom, type Rounds, whyAborted } from "./rounds.js"

/** Two calls that differ do not show which is the odd one, so ranks that are about to arrive get this long. */
const mismatchMillis = 250

/** Fibers get turns of the scheduler instead, so that the failure needs no time to pass. */
const mismatchTurns = Effect.repeatN(Effect.yieldNow(), 50)

/** A rank that is starting up, or in a section, is held to the deadline of that phase instead. */
const isExcused = (state: RankState | undefined) =>
  state !== undefined && (state.sections > 0 || (state.started?.mustBeReady === true && !state.ready))

/** How many rounds a rank is in, and when it last left one. */
interface Wait {
  open: number
  releasedAt: number
}

/** Under one-for-one recovery, this outlives the attempt. */
interface State {
  readonly rounds: Rounds
  readonly ranks: ReadonlyArray<RankState>
  readonly waits: ReadonlyArray<Wait>
}

/** The ranks in a round, by the number that each has for it. */
const byOwnNumber = ({ arrivals }: Round) => {
  const ranks = new Map<number, Array<number>>()
  for (const [rank, { round }] of arrivals) ranks.get(round)?.push(rank) ?? ranks.set(round, [rank])
  return ranks
}

const serve = Effect.fnUntraced(function* (watch: Watch, { rounds, waits }: State, broken: ReadonlyArray<Round>) {
  const finished = new Set(watch.ranks.filter(({ done, exit }) => done || exit?.code === 0))
  const mismatched = new Set<Round>()
  /** For a rank whose round was aborted because a peer lost its place in the order of calls: that peer's error. */
  const abortedFor = new Map<number, CollectiveUsageError>()

  const release = (round: Round) => {
    const now = watch.now()
    watch.cancel(round.key)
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
      key: round.key,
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

  const failMismatched = (round: Round) => {
    const fail = Effect.suspend(() =>
      watch.fail(new CollectiveMismatchError({ ...disagreement(round.arrivals), round: round.number }))
    )
    if (round.arrivals.size === round.group.members.length) return fail
    if ([...round.arrivals.keys()].every((rank) => watch.ranks[rank]?.started?.pid === undefined)) {
      if (mismatched.has(round)) return Effect.void
      mismatched.add(round)
      return watch.background(mismatchTurns, () => fail)
    }
    return Effect.sync(() => watch.alarm(round.key, watch.now() + mismatchMillis, fail))
  }

  const abort = (ranks: ReadonlyArray<number>, group: Group, round: number) => {
    const { fault } = group
    if (fault !== undefined) for (const rank of ranks) abortedFor.set(rank, fault)
    const error = new CollectiveAbortedError({ ranks: fault?.ranks ?? [], reason: whyAborted(group) })
    return watch.send(ranks, { _tag: "Refuse", group: group.name, round, error })
  }

  const abortAll = Effect.fnUntraced(function* (aborted: ReadonlyArray<Round>) {
    for (const round of aborted) {
      release(round)
      for (const [number, ranks] of byOwnNumber(round)) yield* abort(ranks, round.group, number)
    }
  })

  const join = (call: Call, { rank }: RankState) => {
    const step = rounds.join(rank, call, watch.now())
    if (step._tag === "Aborted") return abort([rank], step.group, call.round)
    if (step._tag === "Misused") {
      const error = new CollectiveUsageError({ ranks: [rank], operation: call.operation._tag, reason: step.reason })
      return watch.send([rank], { _tag: "Refuse", group: call.group, round: call.round, error })
    }
    const { round } = step
    const wait = waits[rank]
    if (wait !== undefined) wait.open++
    if (step._tag === "Mismatched") return failMismatched(round)
    if (step._tag === "Complete") {
      release(round)
      if (round.group.brokenBy === undefined) return watch.send(round.group.members, step.release)
      const send = ([round, ranks]: [number, Array<number>]) => watch.send(ranks, { ...step.release, round })
      return Effect.forEach(byOwnNumber(round), send, { discard: true })
    }
    if (round.arrivals.size > 1) return Effect.void
    watchRound(round)
    return failIfDeserted(round)
  }

  yield* abortAll(broken)
  for (const round of rounds.pending()) {
    watchRound(round)
    // The attempt can be failed only once all its rules are in place.
    const check = Effect.suspend(() => (round.mismatched ? failMismatched(round) : failIfDeserted(round)))
    const ifOpen = Effect.when(check, () => round.group.rounds.get(round.key) === round)
    watch.alarm(`${round.key} again`, watch.now(), Effect.asVoid(ifOpen))
  }

  return {
    said: {
      OpenGroup: ({ group, ranks }, { rank }) => {
        const other = rounds.open(rank, group, ranks)
        if (other === undefined) return Effect.void
        const call = (members: ReadonlyArray<number>) => `subgroup "${group}" of ${formatRanks(members)}`
        const theirs = [...other.seats.keys()].map((rank) => ({ rank, operation: call(other.members) }))
        const operations = [...theirs, { rank, operation: call(ranks) }]
        return watch.fail(new CollectiveMismatchError({ ranks: minorityOf(operations), round: 0, operations }))
      },
      CloseGroup: ({ error, group }, { rank }) => abortAll(rounds.close(rank, group, error)),
      Join: join,
      JoinChunk: join,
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
  } satisfies Rule
})

/** Serves the ranks' collectives, and names those that hold one up. */
export const collectives: JobRule = Effect.sync(() => {
  let last: State | undefined
  return (watch) =>
    Effect.suspend(() => {
      const { oneForOne, ranks } = watch
      const before = last
      const isKept = (rank: number) => before?.ranks[rank] === ranks[rank]
      const waits = ranks.map(({ rank }) => (isKept(rank) && before?.waits[rank]) || { open: 0, releasedAt: 0 })
      const state = { rounds: before?.rounds ?? makeRounds(ranks.length), ranks, waits }
      if (oneForOne) last = state
      const broken = before?.rounds.regroup({
        worldSize: ranks.length,
        lost: rankNumbers(before.ranks).filter((rank) => !isKept(rank)),
        casualties: oneForOne?.before?._tag === "Failed" && oneForOne.before.retry === "free",
        survives: (rank) => isKept(rank) && ranks[rank]?.started !== undefined
      })
      // A lost rank's replacement numbers its rounds anew, and must not take an answer for one of its own.
      for (const { arrivals } of broken ?? [])
        for (const rank of arrivals.keys()) if (!isKept(rank)) arrivals.delete(rank)
      return serve(watch, state, broken ?? [])
    })
})
