import * as Effect from "effect/Effect"
import type { Holder, HolderError } from "../../../../services/SnapshotStore.js"
import type { Watch } from "../../engine/rule.js"
import type { Folder } from "../checkpoints/folder.js"
import type { Resuming } from "../checkpoints/resuming.js"
import type { Meetings } from "./meetings.js"
import type { Pace } from "./pacing.js"

/** What a node remembers from one attempt that it leads to the next. Times are on the `Clock`. */
export interface History {
  pace: Pace
  /** Where the snapshots of `pace` went. */
  pacedFor: "memory" | "disk"
  persistedAt: number
  /** How long the last attempt that failed had trained. */
  lastUptime: number | undefined
  /** How many attempts in a row have failed from the snapshot in memory of this step. */
  streak: { readonly step: number; readonly failures: number } | undefined
  /** The kernel has killed a rank for want of memory, while snapshots took some. */
  ranOutOfMemory: boolean
  /** What the user has been warned of. */
  readonly said: Set<string>
}

/** What the parts of the rule share in one attempt. */
export interface Context {
  readonly watch: Watch
  readonly folder: Folder
  readonly resumes: Resuming
  readonly meetings: Meetings
  readonly history: History
  /** By node. There are none if the nodes cannot be reached. */
  readonly holders: ReadonlyArray<Holder>
  /** Warns once in the job for each kind. */
  readonly warn: (kind: string, message: string) => Effect.Effect<void>
}

export const onEachNode = <A>(
  holders: ReadonlyArray<Holder>,
  call: (holder: Holder, node: number) => Effect.Effect<A, HolderError>
): Effect.Effect<ReadonlyArray<A>, HolderError> =>
  Effect.forEach(holders, call, { concurrency: holders.length > 1 ? "unbounded" : 1 })

/** The items of a node's ranks. */
export const ofNode = <A>({ attempt }: Watch, node: number, byRank: ReadonlyArray<A>): ReadonlyArray<A> => {
  const { firstRank = 0, size = 0 } = attempt.nodes[node] ?? {}
  return byRank.slice(firstRank, firstRank + size)
}
