import type { CollectiveUsageError } from "../../../../errors/collective.js"
import { formatRanks } from "../../../../errors/format.js"
import { type Join, type Operation, payloadLimit, worldGroup } from "../../../../services/protocol/collective.js"
import { payloadFits, reduce } from "../../../../services/protocol/reduce.js"

/* Round matching. Messages go in and steps come out; the caller keeps time and does the I/O. */

export interface Group {
  readonly id: number
  readonly name: string
  readonly members: ReadonlyArray<number>
  /** The last round that each member who has opened the group joined. */
  readonly joined: Map<number, number>
  readonly closedBy: Set<number>
  /** Why a member closed it, if that member lost its place in the order of calls. */
  fault?: CollectiveUsageError | undefined
  readonly rounds: Map<number, Round>
}

interface Arrival {
  /** Two calls match if they read the same. */
  readonly call: string
  readonly payload: string
  readonly concurrent: boolean
}

export interface Round {
  readonly group: Group
  readonly number: number
  /** The first arrival's. */
  readonly operation: Operation
  readonly call: string
  readonly openedAt: number
  readonly arrivals: Map<number, Arrival>
  mismatched: boolean
}

type Step =
  | { readonly _tag: "Waiting"; readonly round: Round }
  | { readonly _tag: "Complete"; readonly round: Round; readonly payloads: ReadonlyArray<string> }
  | { readonly _tag: "Mismatched"; readonly round: Round }
  | { readonly _tag: "Aborted"; readonly group: Group }
  | { readonly _tag: "Misused"; readonly reason: string }

/** A rank may run this many rounds of one group ahead of the slowest member. */
const maxOpenRounds = 1024

const describeOperation = (operation: Operation): string => {
  if (operation._tag === "broadcast") return `broadcast from rank ${operation.root}`
  if (operation._tag === "allReduce") return `allReduce (${operation.op} of ${operation.length} ${operation.type})`
  return operation._tag
}

const describeCall = ({ operation, position }: typeof Join.Type): string =>
  describeOperation(operation) + (position === undefined ? "" : ` as number ${position} of its concurrent calls`)

export const describeRound = ({ group, number, operation }: Round): string =>
  `${operation._tag} #${number}${group.name === worldGroup ? "" : ` of the group "${group.name}"`}`

export const missingFrom = (round: Round): ReadonlyArray<number> =>
  round.group.members.filter((rank) => !round.arrivals.has(rank))

const misuse = (
  group: Group,
  rank: number,
  { operation, payload = "", round }: typeof Join.Type
): string | undefined => {
  if (round <= (group.joined.get(rank) ?? 0)) return `it has already joined round ${round}`
  if (group.rounds.size >= maxOpenRounds && !group.rounds.has(round)) return `${maxOpenRounds} rounds are already open`
  const limit = payloadLimit(operation, group.members.length)
  const bytes = Buffer.byteLength(payload)
  if (bytes > limit) return `its payload has ${bytes} bytes, and the limit is ${limit}`
  if (operation._tag === "broadcast" && !group.members.includes(operation.root)) {
    return `the root, rank ${operation.root}, is not in the group`
  }
  if (operation._tag === "allReduce" && !payloadFits(operation.type, operation.length, payload)) {
    return `its payload is not ${operation.length} elements of ${operation.type}`
  }
  return undefined
}

const resultOf = ({ arrivals, group, operation }: Round): ReadonlyArray<string> => {
  const payloadOf = (rank: number) => arrivals.get(rank)?.payload ?? ""
  switch (operation._tag) {
    case "barrier":
      return []
    case "broadcast":
      return [payloadOf(operation.root)]
    case "allGather":
      return group.members.map(payloadOf)
    case "allReduce":
      return [reduce(operation.op, operation.type, group.members.map(payloadOf))]
  }
}

export const destroyedBy = (group: Group): string =>
  group.fault?.message ?? `${formatRanks([...group.closedBy])} destroyed the group "${group.name}"`

export interface Rounds {
  /** Gives the members that others have named, if they differ from `ranks`. */
  readonly open: (rank: number, name: string, ranks: ReadonlyArray<number>) => Group | undefined
  /** Gives the rounds that can no longer finish, and forgets them. */
  readonly close: (rank: number, name: string, fault?: CollectiveUsageError) => ReadonlyArray<Round>
  readonly join: (rank: number, message: typeof Join.Type, now: number) => Step
  readonly pending: () => ReadonlyArray<Round>
}

export const makeRounds = (worldSize: number): Rounds => {
  // A name can be used again while slower members still have its last group open, so it may stand for several.
  const groups = new Map<string, Array<Group>>()
  const current = Array.from({ length: worldSize }, () => new Map<string, Group>())
  let count = 0

  const open: Rounds["open"] = (rank, name, ranks) => {
    const members = [...new Set(ranks)].sort((a, b) => a - b)
    if (!members.includes(rank) || members.some((member) => member >= worldSize)) return undefined
    const named = groups.get(name) ?? []
    let group = named.find((other) => other.members.includes(rank) && !other.joined.has(rank))
    if (group !== undefined && group.members.join() !== members.join()) return group
    if (group === undefined) {
      group = { id: count++, name, members, joined: new Map(), closedBy: new Set(), rounds: new Map() }
      groups.set(name, [...named, group])
    }
    group.joined.set(rank, 0)
    current[rank]?.set(name, group)
    return undefined
  }

  const everyone = current.map((_, rank) => rank)
  const joined = new Map(everyone.map((rank) => [rank, 0]))
  const world: Group = {
    id: count++,
    name: worldGroup,
    members: everyone,
    joined,
    closedBy: new Set(),
    rounds: new Map()
  }
  groups.set(worldGroup, [world])
  for (const own of current) own.set(worldGroup, world)

  return {
    open,
    close: (rank, name, fault) => {
      const group = current[rank]?.get(name)
      if (group === undefined) return []
      current[rank]?.delete(name)
      group.closedBy.add(rank)
      group.fault ??= fault
      const aborted = [...group.rounds.values()]
      group.rounds.clear()
      if (group.closedBy.size === group.members.length) {
        const rest = groups.get(name)?.filter((other) => other !== group) ?? []
        if (rest.length === 0) groups.delete(name)
        else groups.set(name, rest)
      }
      return aborted
    },
    join: (rank, message, now) => {
      const group = current[rank]?.get(message.group)
      if (group === undefined) return { _tag: "Misused", reason: `it is not in an open group "${message.group}"` }
      if (group.closedBy.size > 0) return { _tag: "Aborted", group }
      const reason = misuse(group, rank, message)
      if (reason !== undefined) return { _tag: "Misused", reason }

      const { operation, payload = "", round: number } = message
      const call = describeCall(message)
      const round = group.rounds.get(number) ?? {
        group,
        number,
        operation,
        call,
        openedAt: now,
        arrivals: new Map(),
        mismatched: false
      }
      group.rounds.set(number, round)
      group.joined.set(rank, number)
      round.arrivals.set(rank, { call, payload, concurrent: message.position !== undefined })
      round.mismatched ||= call !== round.call
      if (round.mismatched) return { _tag: "Mismatched", round }
      if (round.arrivals.size < group.members.length) return { _tag: "Waiting", round }
      group.rounds.delete(number)
      return { _tag: "Complete", round, payloads: resultOf(round) }
    },
    pending: () => [...groups.values()].flat().flatMap((group) => [...group.rounds.values()])
  }
}

/** The ranks whose call is not the commonest. With no commonest call, none can be cleared. */
export const minorityOf = (
  calls: ReadonlyArray<{ readonly rank: number; readonly operation: string }>
): ReadonlyArray<number> => {
  const counts = new Map<string, number>()
  for (const { operation } of calls) counts.set(operation, (counts.get(operation) ?? 0) + 1)
  const [first, second] = [...counts].sort(([, a], [, b]) => b - a)
  const commonest = first?.[1] === second?.[1] ? undefined : first?.[0]
  return calls
    .filter(({ operation }) => operation !== commonest)
    .map(({ rank }) => rank)
    .sort((a, b) => a - b)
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
