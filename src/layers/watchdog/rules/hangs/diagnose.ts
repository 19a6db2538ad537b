import { minorityOf } from "../collectives/calls.js"
import { type Blockage, type Facts, findBlockages, isBehind, isInit, type RankFacts } from "./blockages.js"

/** Ranks are in different calls of one round, so it can never finish. */
export interface Mismatch {
  readonly _tag: "Mismatch"
  readonly blockage: Blockage
  readonly since: number
  readonly ranks: ReadonlyArray<number>
  readonly round: number
  readonly operations: ReadonlyArray<{ readonly rank: number; readonly operation: string }>
}

/** Ranks that an operation needs have exited, so it can never finish. */
export interface Desertion {
  readonly _tag: "Desertion"
  readonly blockage: Blockage
  readonly since: number
  readonly ranks: ReadonlyArray<number>
}

/** Nothing has moved for a while. The ranks may only be slow. */
export interface Stall {
  readonly _tag: "Stall"
  /** The operation nearest to the cause. */
  readonly blockage: Blockage
  /** Since when neither it nor anything that it waits for has moved. */
  readonly since: number
  /** Those at the end of the chain of waits, or at fault in its cycle. None, if all members are in one operation. */
  readonly ranks: ReadonlyArray<number>
  /** The operations of the deadlock, if it is one. */
  readonly cycle: ReadonlyArray<Blockage>
  /** The other operations that are held up. */
  readonly others: ReadonlyArray<Blockage>
  /** The members' calls differ, though their numbers cannot prove that they are of one round. */
  readonly mismatch: Mismatch | undefined
}

export type Diagnosis = Mismatch | Desertion | Stall

/** The mismatch that the diagnosis proves or suspects. */
export const mismatchOf = (one: Diagnosis): Mismatch | undefined =>
  one._tag === "Desertion" ? undefined : one._tag === "Stall" ? one.mismatch : one

const ascending = (ranks: Iterable<number>) => [...new Set(ranks)].sort((a, b) => a - b)
const least = (times: ReadonlyArray<number>) => times.reduce((a, b) => Math.min(a, b), Number.POSITIVE_INFINITY)
const greatest = (times: ReadonlyArray<number>) => times.reduce((a, b) => Math.max(a, b), Number.NEGATIVE_INFINITY)
const timesOf = (facts: Facts, ranks: Iterable<number>) => [...ranks].map((rank) => facts[rank]?.since ?? 0)

/** When the first rank entered it. */
export const enteredAt = (facts: Facts, { calls }: Blockage): number => least(timesOf(facts, calls.keys()))

const mismatchIn = (facts: Facts, blockage: Blockage): Mismatch | undefined => {
  const { calls, missing, wait } = blockage
  if (wait._tag !== "Collective") return undefined
  const own = [...calls].flatMap(([rank, call]) =>
    call._tag === "Collective" && call.number === wait.number && call.source !== "guess" ? [{ rank, ...call }] : []
  )
  const complete = missing.length === 0 && own.length === calls.size
  // Numbers that are not a recorder's say nothing until all members are blocked at the same one.
  if (wait.source !== "recorder" && !complete) return undefined
  const differ = (names: ReadonlyArray<string | undefined>) => new Set(names).size > 1
  // A coalesced call has no name of its own. Unequal sizes can work, so they count only once nobody else is awaited.
  const byName = differ(own.map((call) => call.operation).filter((name) => name !== "coalesced"))
  const bySize = complete && own.every((call) => call.size !== undefined) && differ(own.map((call) => call.size))
  if (!byName && !bySize) return undefined
  const operations = own.map(({ operation, rank, size }) => ({
    rank,
    operation: byName ? operation : `${operation}(${size})`
  }))
  const since = greatest(timesOf(facts, calls.keys()))
  return { _tag: "Mismatch", blockage, since, ranks: minorityOf(operations), round: wait.number, operations }
}

/** Counters that include sends can be level while one member finishes a slow round and the rest are in the next. */
const isNumberedAlike = ({ calls }: Blockage) =>
  [...calls.values()].every((call) => call._tag === "Collective" && (call.source === "recorder" || call.exact))

const provenMismatchIn = (facts: Facts, blockage: Blockage) =>
  isNumberedAlike(blockage) ? mismatchIn(facts, blockage) : undefined

/** No member gets through these before all have come. It can be done with any other while some wait for a third. */
const needsAll = new Set(["all_reduce", "all_gather", "reduce_scatter", "barrier", "new_group"])

/** Whether a peer that has exited never did its part of a transfer. */
const leftUndone = ({ transfers }: RankFacts, { calls, needsAny, wait }: Blockage): boolean => {
  if (wait._tag !== "Transfer" || needsAny) return false
  if (!wait.queued) return true
  const done = transfers?.find(({ operation, peer }) => operation !== wait.operation && calls.has(peer))?.count ?? 0
  return transfers !== undefined && done < (wait.number ?? 0)
}

const desertionFrom = (facts: Facts, blockage: Blockage): Desertion | undefined => {
  const { missing, wait } = blockage
  const ranks = missing.filter((rank) => {
    const own = facts[rank]
    if (own?.status !== "finished") return false
    // A rank that has a group got through init_process_group.
    if (wait._tag === "Meeting") return isInit(wait) ? own.groups.length === 0 : needsAll.has(wait.operation)
    if (wait._tag === "Transfer") return leftUndone(own, blockage)
    // One that is known to have entered may have got through, while the rest is still on its way to the others.
    if (wait.source === "guess" || (own.final && !isBehind(own, wait))) return false
    return needsAll.has(wait.operation) || (wait.source === "recorder" && own.final)
  })
  if (ranks.length === 0) return undefined
  const since = Math.max(enteredAt(facts, blockage), least(timesOf(facts, ranks)))
  return { _tag: "Desertion", blockage, since, ranks }
}

/** Who waits in what, and since when each operation has seen no progress, in itself or in what it waits for. */
const followWaits = (facts: Facts, blockages: ReadonlyArray<Blockage>) => {
  const waitsOf = facts.map((): Array<Blockage> => [])
  for (const blockage of blockages) for (const rank of blockage.calls.keys()) waitsOf[rank]?.push(blockage)
  const awaiting = facts.map((): Array<Blockage> => [])
  for (const blockage of blockages) for (const rank of blockage.missing) awaiting[rank]?.push(blockage)
  const stalledAt = new Map(blockages.map((blockage) => [blockage, enteredAt(facts, blockage)]))
  const sinceOf = (blockage: Blockage) => stalledAt.get(blockage) ?? 0
  const rankSince = (rank: number) => {
    const own = waitsOf[rank] ?? []
    return Math.max(facts[rank]?.since ?? 0, own.length === 0 ? Number.NEGATIVE_INFINITY : least(own.map(sinceOf)))
  }
  // Times only rise, and only to one of the ranks' own, so this ends. Progress never enters a closed cycle.
  const unsettled = new Set(blockages)
  for (const blockage of unsettled) {
    unsettled.delete(blockage)
    const { calls, missing, needsAny } = blockage
    const times = missing.length === 0 ? timesOf(facts, calls.keys()) : missing.map(rankSince)
    const awaited = needsAny || missing.length === 0 ? greatest(times) : least(times)
    if (awaited <= sinceOf(blockage)) continue
    stalledAt.set(blockage, awaited)
    for (const rank of calls.keys()) for (const other of awaiting[rank] ?? []) unsettled.add(other)
  }
  return { awaiting, waitsOf, sinceOf, rankSince }
}

/**
 * Says why ranks are blocked: every proof that the job cannot go on, then each stall, the oldest first. Whether one
 * has lasted long enough to act on is for the caller to judge.
 */
export const diagnose = (facts: Facts, now: number): ReadonlyArray<Diagnosis> => {
  const blockages = findBlockages(facts)
  const proofs = blockages.flatMap((one) => provenMismatchIn(facts, one) ?? desertionFrom(facts, one) ?? [])
  const { awaiting, rankSince, sinceOf, waitsOf } = followWaits(facts, blockages)
  const told = new Set<Blockage>()
  const stalls: Array<Stall> = []

  for (const start of blockages.toSorted((a, b) => sinceOf(a) - sinceOf(b))) {
    if (told.has(start)) continue
    // Of several late ranks, one that moved in the second half of the stall is not what holds it up.
    const cutoff = Math.max(sinceOf(start), (sinceOf(start) + now) / 2)
    const stuckFor = (blockage: Blockage) => blockage.missing.filter((rank) => rankSince(rank) <= cutoff)
    const nextOf = (blockage: Blockage) =>
      new Set(stuckFor(blockage).flatMap((rank) => (waitsOf[rank] ?? []).filter((other) => sinceOf(other) <= cutoff)))
    const reach = (from: Blockage) => {
      const reached = nextOf(from)
      for (const blockage of reached) for (const next of nextOf(blockage)) reached.add(next)
      return reached
    }
    const chain = [...new Set([start, ...reach(start)])]
    // The rules that serve Regroup's own operations answer for a chain that has no other.
    if (chain.every(({ wait }) => wait.served)) continue
    const endsOf = (blockage: Blockage) => stuckFor(blockage).filter((rank) => waitsOf[rank]?.length === 0)
    const ends = ascending(chain.flatMap(endsOf))
    const full = chain.find(({ missing }) => missing.length === 0)
    const cycle = ends.length === 0 && full === undefined ? closedCycle(start, reach) : []
    const nearest =
      chain.find((blockage) => blockage.missing.length > 0 && endsOf(blockage).length === blockage.missing.length) ??
      chain.find((blockage) => endsOf(blockage).length > 0)
    const commonest = commonestOf(cycle)
    const blockage = nearest ?? full ?? commonest ?? cycle[0] ?? start
    const involved = new Set(chain)
    for (const { calls } of involved) {
      for (const rank of calls.keys()) for (const other of awaiting[rank] ?? []) involved.add(other)
    }
    for (const other of chain) told.add(other)
    // What only waits behind this stall is not one of its own.
    for (const other of involved) if (other.missing.every((rank) => waitsOf[rank]?.length)) told.add(other)
    const mismatch = blockage === full && !isNumberedAlike(full) ? mismatchIn(facts, full) : undefined
    stalls.push({
      _tag: "Stall",
      blockage,
      since: sinceOf(start),
      ranks: cycle.length === 0 ? (mismatch?.ranks ?? ends) : ascending(commonest?.missing ?? cycle.flatMap(stuckFor)),
      cycle,
      mismatch,
      others: [...involved].filter((other) => other !== blockage && !cycle.includes(other))
    })
  }
  return [...proofs, ...stalls]
}

/** Where one set of ranks is split between two operations, the one with more of them. The rest took the wrong turn. */
const commonestOf = (cycle: ReadonlyArray<Blockage>): Blockage | undefined => {
  const [most, fewest, third] = cycle.toSorted((a, b) => b.calls.size - a.calls.size)
  if (most === undefined || fewest === undefined || third !== undefined) return undefined
  const awaitsAll = (one: Blockage, other: Blockage) =>
    ascending(one.missing).join() === ascending(other.calls.keys()).join()
  return most.calls.size > fewest.calls.size && awaitsAll(most, fewest) && awaitsAll(fewest, most) ? most : undefined
}

/** From a chain with no end, the cycle that waits for nothing outside itself. */
const closedCycle = (start: Blockage, reach: (from: Blockage) => ReadonlySet<Blockage>): ReadonlyArray<Blockage> => {
  const reached = [...reach(start)]
  const deeper = reached.findLast((other) => !reach(other).has(start))
  return deeper === undefined ? reached : closedCycle(deeper, reach)
}
