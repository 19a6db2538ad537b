import type { CollectiveUsageError } from "../../../../errors/collective.js"
import { formatRanks } from "../../../../errors/format.js"
import { worldGroup } from "../../../../services/protocol/collective.js"
import { type Call, describeCall, flawOf } from "./calls.js"
import { type Group, type Groups, makeGroups, type Round } from "./groups.js"
import { type Result, resultOf } from "./results.js"

/* Round matching. Messages go in and steps come out; the caller keeps time and does the I/O. */

type Step =
  | { readonly _tag: "Waiting"; readonly round: Round }
  | { readonly _tag: "Complete"; readonly round: Round; readonly release: Result }
  | { readonly _tag: "Mismatched"; readonly round: Round }
  | { readonly _tag: "Aborted"; readonly group: Group }
  | { readonly _tag: "Misused"; readonly reason: string }

/** A rank may run this many rounds of one group ahead of the slowest member. */
const maxOpenRounds = 1024

export const describeRound = ({ group, number, operation }: Round): string =>
  `${operation._tag} #${number}${group.name === worldGroup ? "" : ` of the group "${group.name}"`}`

export const missingFrom = (round: Round): ReadonlyArray<number> =>
  round.group.members.filter((rank) => !round.arrivals.has(rank))

export const whyAborted = ({ brokenBy, closedBy, fault, name, vacant }: Group): string => {
  const destroyers = [...closedBy].filter((rank) => !vacant.has(rank))
  if (fault === undefined && destroyers.length === 0 && brokenBy !== undefined) return brokenBy
  return fault?.message ?? `${formatRanks([...closedBy])} destroyed the group "${name}"`
}

/** How the ranks of an attempt differ from those of the last, under one-for-one recovery. */
interface Change {
  readonly worldSize: number
  /** Those that were replaced or removed. */
  readonly lost: ReadonlyArray<number>
  /** They fell only because a group had broken. */
  readonly casualties: boolean
  /** Whether the rank has been running, and runs on. */
  readonly survives: (rank: number) => boolean
}

export interface Rounds {
  readonly open: Groups["open"]
  /** Gives the rounds that can no longer finish, and forgets them. */
  readonly close: (rank: number, name: string, fault?: CollectiveUsageError) => ReadonlyArray<Round>
  /** Breaks the groups that the change touches. Gives their rounds, and forgets them. */
  readonly regroup: (change: Change) => ReadonlyArray<Round>
  readonly join: (rank: number, call: Call, now: number) => Step
  readonly pending: () => ReadonlyArray<Round>
}

const takeRounds = (group: Group) => {
  const rounds = [...group.rounds.values()]
  group.rounds.clear()
  return rounds
}

/** Each survivor hears of the break once, and its next round is then the first of the group's new count. */
const breakGroup = (group: Group, reason: string, survives: Change["survives"]) => {
  const rounds = takeRounds(group)
  group.brokenBy = reason
  // A rank that has left the group will never say that it has read them.
  group.unread.clear()
  for (const [rank, seat] of group.seats) {
    seat.base = seat.last
    seat.owedAbort = survives(rank) && !rounds.some(({ arrivals }) => arrivals.has(rank))
  }
  return rounds
}

/** A casualty that has not joined a round since the last break leaves nobody out of step with its replacement. */
const wasInUse = ({ closedBy, seats }: Group, rank: number) => {
  const seat = seats.get(rank)
  return closedBy.has(rank) || (seat !== undefined && seat.last > seat.base)
}

const isFromOtherItem = (round: Round, call: Call) => {
  if (call._tag !== "Join" || call.branch === undefined) return false
  const { item, of } = call.branch
  round.items ??= new Map()
  if (!round.items.has(of)) round.items.set(of, item)
  return round.items.get(of) !== item
}

export const makeRounds = (worldSize: number): Rounds => {
  const groups = makeGroups(worldSize)

  const join: Rounds["join"] = (rank, call, now) => {
    const group = groups.of(rank, call.group)
    const seat = group?.seats.get(rank)
    if (!group || !seat) return { _tag: "Misused", reason: `it is not in an open group "${call.group}"` }
    const isChunk = call._tag === "JoinChunk"
    if (!isChunk && call.round <= seat.last) {
      return { _tag: "Misused", reason: `it has already joined round ${call.round}` }
    }
    // A call that began beside an aborted one belongs with it, not with the calls that follow the error.
    const oldest = isChunk ? call.round : (call.waitsFor ?? call.round)
    if (group.closedBy.size > 0 || seat.owedAbort || oldest <= seat.base) {
      if (!isChunk) seat.base = seat.last = call.round
      seat.owedAbort = false
      return { _tag: "Aborted", group }
    }

    const number = call.round - seat.base
    const key = `round ${group.id} ${number} ${isChunk ? call.chunk : 0}`
    const found = group.rounds.get(key)
    const full = found === undefined && group.rounds.size >= (isChunk ? 2 : 1) * maxOpenRounds
    const reason = full ? `${maxOpenRounds} rounds are already open` : flawOf(call, group.members)
    if (reason !== undefined) return { _tag: "Misused", reason }

    const described = describeCall(call)
    const round = found ?? {
      ...{ group, key, number, operation: call.operation, call: described, openedAt: now },
      ...{ arrivals: new Map(), items: undefined, mismatched: false }
    }
    group.rounds.set(key, round)
    if (!isChunk) seat.last = call.round
    round.arrivals.set(rank, call)
    if (described !== round.call || isFromOtherItem(round, call)) round.mismatched = true
    if (round.mismatched) return { _tag: "Mismatched", round }
    if (round.arrivals.size < group.members.length) return { _tag: "Waiting", round }
    group.rounds.delete(key)
    return { _tag: "Complete", round, release: resultOf(round, call) }
  }

  return {
    join,
    open: groups.open,
    close: (rank, name, fault) => {
      const group = groups.close(rank, name, fault)
      return group === undefined ? [] : takeRounds(group)
    },
    regroup: ({ casualties, lost, survives, worldSize }) => {
      const broken = groups.all().flatMap((group) => {
        const gone = lost.filter((rank) => group.members.includes(rank) && (!casualties || wasInUse(group, rank)))
        const resized =
          group.name === worldGroup ? group.members.length !== worldSize : gone.some((r) => r >= worldSize)
        if (resized) return breakGroup(group, `the job was resized to ${worldSize}`, survives)
        return gone.length === 0
          ? []
          : breakGroup(group, `the group "${group.name}" lost ${formatRanks(gone)}`, survives)
      })
      groups.replace(lost, worldSize)
      return broken
    },
    pending: () => groups.all().flatMap((group) => [...group.rounds.values()])
  }
}

/** Follows waits from round to round, to the ranks that wait for nobody. Those of a cycle, if there are none. */
export const holdingUp = (
  round: Round,
  pending: ReadonlyArray<Round>
): { readonly ranks: ReadonlyArray<number>; readonly deadlock: boolean } => {
  const reached = new Set(missingFrom(round))
  const visited = new Set([round])
  const ends: Array<number> = []
  for (const rank of reached) {
    const waitsIn = pending.filter((other) => other.arrivals.has(rank))
    if (waitsIn.length === 0) ends.push(rank)
    for (const other of waitsIn) {
      if (!visited.has(other)) for (const next of missingFrom(other)) reached.add(next)
      visited.add(other)
    }
  }
  const deadlock = ends.length === 0
  return { ranks: (deadlock ? [...reached] : ends).sort((a, b) => a - b), deadlock }
}
