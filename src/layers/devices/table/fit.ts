import * as Either from "effect/Either"
import { InsufficientClusterResourcesError } from "../../../errors/devices.js"
import type { Device, RankTable } from "./model.js"

const byRank = (a: Device, b: Device) => a.rank - b.rank

/**
 * The most devices that make whole replicas with the same number on every server that is kept. Of equal totals, the
 * one on the fewest servers wins, since links within a server are the faster.
 */
const evenly = (healthy: ReadonlyArray<ReadonlyArray<Device>>, need: number): ReadonlyArray<Device> => {
  const most = healthy.reduce((largest, devices) => Math.max(largest, devices.length), 0)
  let best = { each: 0, servers: 0 }
  for (let each = most; each > 0; each--) {
    let servers = healthy.filter((devices) => devices.length >= each).length
    while ((servers * each) % need !== 0) servers--
    if (servers * each > best.servers * best.each) best = { each, servers }
  }
  return healthy
    .filter((devices) => devices.length >= best.each)
    .slice(0, best.servers)
    .flatMap((devices) => devices.slice(0, best.each))
}

/** Drops the faulty ranks, and keeps the first devices that make whole replicas. Gives each kept rank's new number. */
export const fit = (
  { format, servers }: RankTable,
  need: number,
  faulty: ReadonlySet<number>
): Either.Either<ReadonlyMap<number, number>, InsufficientClusterResourcesError> => {
  const healthy = servers
    .map(({ devices }) => devices.filter(({ rank }) => !faulty.has(rank)).sort(byRank))
    .sort((a, b) => (a[0]?.rank ?? 0) - (b[0]?.rank ?? 0))
  const all = healthy.flat().sort(byRank)
  // Only 910B and A3 take unequal servers. Version 1.2 is for A3, and a table that is unequal already speaks for itself.
  const mayDiffer = format === "1.2" || new Set(servers.map(({ devices }) => devices.length)).size > 1
  const kept = mayDiffer ? all.slice(0, all.length - (all.length % need)) : evenly(healthy, need).toSorted(byRank)
  if (kept.length > 0) return Either.right(new Map(kept.map(({ rank }, index) => [rank, index])))
  const reason =
    all.length < need
      ? undefined
      : "HCCL needs the same number on every server, and no such choice makes whole replicas"
  return Either.left(new InsufficientClusterResourcesError({ ranks: [], needed: need, available: all.length, reason }))
}
