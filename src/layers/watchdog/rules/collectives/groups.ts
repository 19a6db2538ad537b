import type { CollectiveUsageError } from "../../../../errors/collective.js"
import { type Operation, worldGroup } from "../../../../services/protocol/collective.js"
import type { Call } from "./calls.js"

/* Which groups there are, and who is in them. */

/** A rank's place in a group that it has opened. The numbers are the rank's own count of the group's rounds. */
interface Seat {
  /** The last round that it joined. */
  last: number
  /** Its last round before the group last broke. Ranks that have run for different times count differently. */
  base: number
  /** The group has broken, and the rank has yet to be told. */
  owedAbort: boolean
}

export interface Round {
  readonly group: Group
  readonly key: string
  /** Counts from the group's last break. */
  readonly number: number
  /** The first arrival's. */
  readonly operation: Operation
  readonly call: string
  readonly openedAt: number
  readonly arrivals: Map<number, Call>
  /** The item that the arrivals come from, for each shape of `Effect.all` among them. */
  items: Map<string, string> | undefined
  mismatched: boolean
}

export interface Group {
  readonly id: number
  readonly name: string
  members: ReadonlyArray<number>
  readonly seats: Map<number, Seat>
  readonly closedBy: Set<number>
  /** Members that were lost, and whose replacements have not opened the group. */
  readonly vacant: Set<number>
  /** Why a member closed it, if that member lost its place in the order of calls. */
  fault?: CollectiveUsageError | undefined
  /** Why it last broke. */
  brokenBy?: string | undefined
  readonly rounds: Map<string, Round>
  /** How many chunks have been released, and the bytes of those that a member may have yet to read, by serial. */
  chunks: number
  readonly unread: Map<number, Uint8Array>
}

export interface Groups {
  readonly all: () => ReadonlyArray<Group>
  /** The group that the rank has open under this name. */
  readonly of: (rank: number, name: string) => Group | undefined
  /** Gives the group that others have opened, if its members differ from `ranks`. */
  readonly open: (rank: number, name: string, ranks: ReadonlyArray<number>) => Group | undefined
  readonly close: (rank: number, name: string, fault?: CollectiveUsageError) => Group | undefined
  /** New ranks take the place of the `lost`, in a world of this size. They are in no subgroup until they open it. */
  readonly replace: (lost: ReadonlyArray<number>, worldSize: number) => void
}

const newSeat = (): Seat => ({ last: 0, base: 0, owedAbort: false })

export const makeGroups = (worldSize: number): Groups => {
  // A name can be used again while slower members still have its last group open, so it may stand for several.
  const named = new Map<string, ReadonlyArray<Group>>()
  const opened: Array<Map<string, Group>> = []
  let count = 0

  const create = (name: string, members: ReadonlyArray<number>) => {
    const group: Group = {
      id: count++,
      name,
      members,
      seats: new Map(),
      closedBy: new Set(),
      vacant: new Set(),
      rounds: new Map(),
      chunks: 0,
      unread: new Map()
    }
    named.set(name, [...(named.get(name) ?? []), group])
    return group
  }
  const world = create(worldGroup, [])
  const all = () => [...named.values()].flat()

  const seat = (rank: number, group: Group) => {
    group.seats.set(rank, newSeat())
    group.vacant.delete(rank)
    opened[rank]?.set(group.name, group)
  }

  const forgetIfEmpty = (group: Group) => {
    if (group === world || group.members.some((rank) => !group.closedBy.has(rank) && !group.vacant.has(rank))) return
    const rest = named.get(group.name)?.filter((other) => other !== group) ?? []
    if (rest.length === 0) named.delete(group.name)
    else named.set(group.name, rest)
  }

  const replace: Groups["replace"] = (lost, size) => {
    for (const group of all()) {
      for (const rank of lost.filter((rank) => group.members.includes(rank))) {
        group.seats.delete(rank)
        group.vacant.add(rank)
        if (group !== world && rank >= size) group.closedBy.add(rank)
        // It was closed only because that rank was out of step.
        else if (group.fault !== undefined) group.closedBy.delete(rank)
      }
      if (group.closedBy.size === 0) group.fault = undefined
      forgetIfEmpty(group)
    }
    opened.length = Math.min(opened.length, size)
    world.members = Array.from({ length: size }, (_, rank) => rank)
    for (const rank of world.members.filter((rank) => !world.seats.has(rank))) {
      opened[rank] = new Map()
      seat(rank, world)
    }
  }
  replace([], worldSize)

  return {
    all,
    replace,
    of: (rank, name) => opened[rank]?.get(name),
    open: (rank, name, ranks) => {
      const members = [...new Set(ranks)].sort((a, b) => a - b)
      if (!members.includes(rank) || members.some((member) => member >= opened.length)) return undefined
      const awaits = (group: Group) =>
        group.members.includes(rank) && !group.seats.has(rank) && !(group.vacant.has(rank) && group.closedBy.size > 0)
      const group = named.get(name)?.find(awaits) ?? create(name, members)
      if (group.members.join() !== members.join()) return group
      seat(rank, group)
      return undefined
    },
    close: (rank, name, fault) => {
      const group = opened[rank]?.get(name)
      if (group === undefined) return undefined
      opened[rank]?.delete(name)
      group.closedBy.add(rank)
      group.fault ??= fault
      forgetIfEmpty(group)
      return group
    }
  }
}
