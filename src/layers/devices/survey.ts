import * as Either from "effect/Either"
import type { RankTableError } from "../../errors/devices.js"
import { formatRanks, ranksThat } from "../../errors/format.js"
import { readFaults } from "./faults.js"
import { readJson } from "./files.js"
import { type Fault, fault, inFile } from "./json.js"
import { chooseSources, impossible, readShardGroups } from "./restore.js"
import type { RankTable } from "./table/model.js"
import { readTable, warningsFor } from "./table/read.js"

/** The files and figures that decide which devices a job runs on. Ranks are numbered as in the input table. */
export interface Sources {
  /** An Ascend HCCL rank table. It is never changed. */
  readonly rankTable: string
  /** The devices that one model replica needs. By default one for each restore rank or shard, else 1. */
  readonly replicaSize?: number | undefined
  /** The ranks that hold one whole replica. An empty list is no strategy, and `[-1]` says that none is possible. */
  readonly restoreRanks?: ReadonlyArray<number> | undefined
  /** A JSON list of the groups of ranks that hold the same shard. */
  readonly shardGroups?: string | undefined
  /** A `fault-npus` or `reset.json`. It need not exist. */
  readonly faultFile?: string | undefined
  readonly excludeRanks?: ReadonlyArray<number> | undefined
}

export interface Survey {
  readonly table: RankTable
  readonly size: number
  readonly faulty: ReadonlySet<number>
  readonly need: number
  /** The restore strategy, for the workers' environment. */
  readonly variables: Readonly<Record<string, string>>
  readonly warnings: ReadonlyArray<string>
}

export interface Unreadable {
  readonly error: RankTableError
  readonly pending: boolean
}

const from = <A>(file: string, read: Either.Either<A, Fault>): Either.Either<A, Unreadable> =>
  Either.mapLeft(read, (found) => ({ error: inFile(file, found), pending: found.pending === true }))

const readGroups = (file: string, size: number) =>
  Either.flatMap(Either.flatMap(readJson(file), readShardGroups), (groups) => {
    const stranger = groups.flat().find((rank) => rank >= size)
    return stranger === undefined
      ? Either.right(groups)
      : fault([], `rank ${stranger} is not among the table's ${size} ranks`)
  })

/** Reads every source afresh. */
export const survey = (sources: Sources): Either.Either<Survey, Unreadable> =>
  Either.gen(function* () {
    const { excludeRanks = [], faultFile, rankTable, restoreRanks = [], shardGroups } = sources
    const table = yield* from(rankTable, Either.flatMap(readJson(rankTable), readTable))
    const size = table.servers.reduce((sum, { devices }) => sum + devices.length, 0)
    const reported = faultFile === undefined ? [] : yield* from(faultFile, readFaults(faultFile))
    const groups = shardGroups === undefined ? undefined : yield* from(shardGroups, readGroups(shardGroups, size))

    const faulty = new Set([...excludeRanks, ...reported].filter((rank) => rank < size))
    const strangers = reported.filter((rank) => rank >= size)
    const hopeless = restoreRanks.join() === impossible
    const strategy = groups && chooseSources(groups, faulty)
    const shards = groups && chooseSources(groups, new Set()).sources.length
    return {
      table,
      size,
      faulty,
      need: sources.replicaSize ?? ((hopeless ? 0 : restoreRanks.length) || shards || 1),
      variables: strategy?.variables ?? (restoreRanks.length > 0 ? { RESTORE_RANKS: restoreRanks.join() } : {}),
      warnings: [
        ...warningsFor(table).map((warning) => `${rankTable}: ${warning}`),
        ...(strangers.length > 0 ? [`${faultFile}: ${ranksThat(strangers, "is", "are")} not in the rank table`] : []),
        ...(hopeless
          ? ["the restore ranks are -1: no restore is possible, and they say nothing of a replica's size"]
          : []),
        ...(strategy?.lost ?? []).map(
          (group) =>
            `the shard held by ${formatRanks(group)} is lost: all its holders are faulty, so RESTORE_RANKS is -1`
        )
      ]
    }
  })
