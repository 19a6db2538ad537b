import type { Position } from "../../../../services/protocol/probe.js"
import type { Casualties, RankState, Watch } from "../../engine/rule.js"
import { heartbeatOf } from "../deadlines/liveness.js"
import type { Facts, RankFacts, Wait } from "./blockages.js"

interface Waited {
  readonly waits: ReadonlyArray<Wait>
  readonly since: number
  readonly until: number
}

interface Known {
  position: Position | undefined
  /** The number of positions that the rank has sent. */
  told: number
  /** The counters of its last open groups. */
  groups: Position["groups"]
  movedAt: number
  /** The wait that it last left, until it enters another operation. */
  left: Waited | undefined
}

const sameCounts = (a: Position["groups"], b: Position["groups"]) =>
  a.length === b.length && a.every(({ count, group }, index) => b[index]?.group === group && b[index].count === count)

/** What the ranks have said of their places in one attempt, as the facts of a diagnosis. */
export const makePositions = (watch: Watch) => {
  const known = watch.ranks.map(
    (): Known => ({ position: undefined, told: 0, groups: [], movedAt: 0, left: undefined })
  )
  const waiting = new Set<number>()
  const unread = new Set<number>()
  const silenceMillis = Math.max(1000, 3 * heartbeatOf(watch.settings))

  const leave = (rank: number, own: Known) => {
    const waits = own.position?.waits
    unread.delete(rank)
    if (waiting.delete(rank) && waits !== undefined) own.left = { waits, since: own.movedAt, until: watch.now() }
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
    const { groups = [], movedAt = 0, position } = known[state.rank] ?? {}
    const quiet = state.client !== undefined && watch.now() - state.heardAt > silenceMillis
    const silent = !position?.reading && (quiet || unanswered?.has(state.rank))
    const reported = waiting.has(state.rank) ? (position?.waits ?? []) : []
    return {
      status: state.exit?.code === 0 ? "finished" : silent ? "silent" : "live",
      since: state.sections > 0 ? watch.now() : Math.max(movedAt, state.leftSectionAt),
      waits: state.sections === 0 ? [...reported, ...served] : [],
      groups,
      entered: position?.entered ?? [],
      final: position?.phase === "exiting",
      transfers: position?.transfers
    }
  }

  return {
    waiting: waiting as ReadonlySet<number>,
    /** The ranks that could say more of their waits if they were asked. Take out those that are. */
    unread,
    of: (rank: number): Position | undefined => known[rank]?.position,
    movedAt: (rank: number): number => known[rank]?.movedAt ?? 0,

    update: (rank: number, position: Position): void => {
      const own = known[rank]
      if (own === undefined) return
      leave(rank, own)
      // A closed rank had a default group, even if for too short a time to be seen.
      const kept = own.groups.length > 0 ? own.groups : [{ group: "0", count: 0 }]
      const groups = position.phase === "closed" ? kept : position.groups
      if (!sameCounts(groups, own.groups)) own.left = undefined
      const stillSince = watch.now() - position.still
      if (position.waits?.length) waiting.add(rank)
      if (position.unread && !position.reading) unread.add(rank)
      Object.assign(own, { position, groups, told: own.told + 1, movedAt: Math.max(own.movedAt, stillSince) })
    },

    /** The rank got on with its work in a way that its counters do not show. */
    moved: (rank: number): void => {
      const own = known[rank]
      if (own !== undefined && !waiting.has(rank)) own.movedAt = watch.now()
    },

    /** The process that reported is gone. */
    forget: (rank: number): void => {
      const own = known[rank]
      if (own !== undefined) leave(rank, own)
    },

    /** Gives a way to learn, later, which ranks that have a position have sent no newer one. */
    mark: (): (() => ReadonlySet<number>) => {
      const before = known.map(({ told }) => told)
      return () => new Set(known.flatMap(({ told }, rank) => (told > 0 && told === before[rank] ? [rank] : [])))
    },

    facts: (unanswered?: ReadonlySet<number>): Facts => {
      const served = servedWaits()
      return watch.ranks.map((state) => factsOf(state, served[state.rank], unanswered))
    },

    /** When the first casualty was thrown out of its wait. Behind a wrapper, its failure is known only at its exit. */
    fellAt: ({ ranks, since }: Casualties): number =>
      ranks.reduce((first, rank) => Math.min(first, known[rank]?.left?.until ?? first), since),

    /** The facts as they were just before the casualties fell, which also threw the other waiting ranks out. */
    factsBefore: (casualties: Casualties): Facts => {
      const fallen = new Set(casualties.ranks)
      const served = servedWaits()
      return watch.ranks.map((state) => {
        const facts = factsOf(state, served[state.rank])
        const left = known[state.rank]?.left
        if (facts.waits.length > 0) return facts
        if (left === undefined || !(fallen.has(state.rank) || left.until > casualties.since - 500)) return facts
        return { ...facts, status: "live", waits: left.waits, since: left.since }
      })
    }
  }
}

export type Positions = ReturnType<typeof makePositions>
