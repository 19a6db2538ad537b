import type { Position } from "../../../../services/protocol/probe.js"
import { heartbeatOf } from "../../engine/intervals.js"
import { type RankState, rankNumbers } from "../../engine/ranks.js"
import type { Casualties, Watch } from "../../engine/rule.js"
import type { Facts, RankFacts, Wait } from "./blockages.js"

/** The operations in which a rank is blocked, and since when. */
interface Waiting {
  readonly waits: ReadonlyArray<Wait>
  readonly since: number
}

/** What a rank's last position does not show. */
interface History {
  /** The counters of its last open groups. */
  groups: Position["groups"]
  /** When it last got on with its work in a way that its counters do not show. */
  movedAt: number
  /** The wait that it last left, until it enters another operation. */
  left: (Waiting & { readonly until: number }) | undefined
}

const sameCounts = (a: Position["groups"], b: Position["groups"]) =>
  a.length === b.length && a.every(({ count, group }, index) => b[index]?.group === group && b[index].count === count)

/** Follows the ranks into and out of their waits, and gives the facts for a diagnosis. */
export const trackWaits = (watch: Watch) => {
  const history = watch.ranks.map((): History => ({ groups: [], movedAt: 0, left: undefined }))
  const waiting = new Map<number, Waiting>()
  const unread = new Set<number>()
  const silenceMillis = Math.max(1000, 3 * heartbeatOf(watch.settings))

  const movedAt = ({ position, rank }: RankState) => Math.max(position?.movedAt ?? 0, history[rank]?.movedAt ?? 0)

  const leave = (rank: number) => {
    const [own, left] = [history[rank], waiting.get(rank)]
    unread.delete(rank)
    waiting.delete(rank)
    if (own !== undefined && left !== undefined) own.left = { ...left, until: watch.now() }
  }

  /** Each rank's waits in Regroup's own operations. */
  const servedWaits = () => {
    const waits = watch.ranks.map((): Array<Wait> => [])
    for (const served of watch.served()) {
      const members = [...served.waiting, ...served.missing].sort((a, b) => a - b)
      const ranks = members.length === waits.length ? undefined : members
      const wait = { _tag: "Meeting", operation: served.operation, ranks, served } as const
      for (const rank of served.missing.length > 0 ? served.waiting : []) waits[rank]?.push(wait)
    }
    return waits
  }

  const factsOf = (state: RankState, served: ReadonlyArray<Wait> = [], unanswered?: ReadonlySet<number>): RankFacts => {
    const { position } = state
    const quiet = state.client !== undefined && watch.now() - state.heardAt > silenceMillis
    const silent = !position?.reading && (quiet || unanswered?.has(state.rank))
    const reported = waiting.get(state.rank)?.waits ?? []
    return {
      status: state.exit?.code === 0 ? "finished" : silent ? "silent" : "live",
      since: state.sections > 0 ? watch.now() : Math.max(movedAt(state), state.leftSectionAt),
      waits: state.sections === 0 ? [...reported, ...served] : [],
      groups: history[state.rank]?.groups ?? [],
      entered: position?.entered ?? [],
      final: position?.phase === "exiting",
      transfers: position?.transfers
    }
  }

  return {
    waiting: waiting as ReadonlyMap<number, Waiting>,
    /** The ranks that could say more of their waits if they were asked. Remove a rank once it has been asked. */
    unread,
    movedAt,

    /** The rank has sent a new position. */
    update: (state: RankState): void => {
      const { position, rank } = state
      const own = history[rank]
      if (own === undefined || position === undefined) return
      leave(rank)
      // A closed rank had a default group, even if for too short a time to be seen.
      const kept = own.groups.length > 0 ? own.groups : [{ group: "0", count: 0 }]
      const groups = position.phase === "closed" ? kept : position.groups
      if (!sameCounts(groups, own.groups)) own.left = undefined
      own.groups = groups
      if (position.waits?.length) waiting.set(rank, { waits: position.waits, since: movedAt(state) })
      if (position.unread && !position.reading) unread.add(rank)
    },

    /** The rank got on with its work in a way that its counters do not show. */
    moved: (rank: number): void => {
      const own = history[rank]
      if (own !== undefined && !waiting.has(rank)) own.movedAt = watch.now()
    },

    /** The process that reported is gone. */
    forget: leave,

    /** Gives a way to learn, later, which ranks that have a position have sent no newer one. */
    mark: (): (() => ReadonlySet<number>) => {
      const before = watch.ranks.map(({ position }) => position?.number)
      return () =>
        new Set(rankNumbers(watch.ranks.filter(({ position, rank }) => position && position.number === before[rank])))
    },

    facts: (unanswered?: ReadonlySet<number>): Facts => {
      const served = servedWaits()
      return watch.ranks.map((state) => factsOf(state, served[state.rank], unanswered))
    },

    /** When the first casualty was thrown out of its wait. Behind a wrapper, its failure is known only at its exit. */
    fellAt: ({ ranks, since }: Casualties): number =>
      ranks.reduce((first, rank) => Math.min(first, history[rank]?.left?.until ?? first), since),

    /** The facts as they were just before the casualties fell, which also threw the other waiting ranks out. */
    factsBefore: (casualties: Casualties): Facts => {
      const fallen = new Set(casualties.ranks)
      const served = servedWaits()
      return watch.ranks.map((state) => {
        const facts = factsOf(state, served[state.rank])
        const left = history[state.rank]?.left
        if (facts.waits.length > 0) return facts
        if (left === undefined || !(fallen.has(state.rank) || left.until > casualties.since - 500)) return facts
        return { ...facts, status: "live", waits: left.waits, since: left.since }
      })
    }
  }
}

export type WaitTracker = ReturnType<typeof trackWaits>
