import * as Either from "effect/Either"
import { Digits, decode, type Fault, list } from "./json.js"
import { checkNotEmpty } from "./table/model.js"

/** Each group is the ranks that hold the same shard, in ascending order. */
export type ShardGroups = ReadonlyArray<ReadonlyArray<number>>

const ascending = (ranks: Iterable<number>) => [...new Set(ranks)].sort((a, b) => a - b)

/** Every rank may list its own group, so a group that is repeated counts once. */
export const readShardGroups = (json: unknown): Either.Either<ShardGroups, Fault> =>
  Either.gen(function* () {
    const groups = yield* decode(list(list(Digits)), json)
    yield* checkNotEmpty([], groups)
    for (const [index, group] of groups.entries()) yield* checkNotEmpty([index], group)
    const sorted = groups.map((group) => ascending(group.map(Number)))
    return [...new Map(sorted.map((group) => [group.join(), group])).values()]
  })

export interface Strategy {
  /** The ranks to restore from; empty if a shard is lost. */
  readonly sources: ReadonlyArray<number>
  /** The shards that no healthy rank holds. */
  readonly lost: ShardGroups
  readonly variables: { readonly RESTORE_RANKS: string; readonly RESTORE_RANKS_MAP: string }
}

/** Says that no restore is possible. */
export const impossible = "-1"

/** Picks the lowest healthy rank of each group. */
export const chooseSources = (groups: ShardGroups, faulty: ReadonlySet<number>): Strategy => {
  const picks = groups.map((group) => ({ group, source: group.find((rank) => !faulty.has(rank)) }))
  const lost = picks.filter(({ source }) => source === undefined).map(({ group }) => group)
  if (lost.length > 0) return { sources: [], lost, variables: { RESTORE_RANKS: impossible, RESTORE_RANKS_MAP: "{}" } }
  const sources = ascending(picks.flatMap(({ source }) => source ?? []))
  const map = JSON.stringify(Object.fromEntries(picks.map(({ group, source }) => [group.join(), source])))
  return { sources, lost, variables: { RESTORE_RANKS: sources.join(), RESTORE_RANKS_MAP: map } }
}
