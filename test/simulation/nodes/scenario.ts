import * as Effect from "effect/Effect"
import { between, chance, oneOf } from "../../../src/programs/testing/scenario.js"

/** What a store that can be reached may do. Unless it is slow, it renews leases as ever. */
export type StoreFault = { readonly at: number; readonly lasts: number } & (
  | { readonly _tag: "SlowStore"; readonly delay: number }
  /** A full store still revokes leases. The last two strike the watches that are open, and do not last. */
  | { readonly _tag: "FullStore" | "ReadOnlyStore" | "StuckWrites" | "Compaction" | "SilentWatches" }
)

const storeFaults = ["SlowStore", "FullStore", "ReadOnlyStore", "StuckWrites", "Compaction", "SilentWatches"]
export const isStoreFault = (fault: NodeFault): fault is StoreFault => storeFaults.includes(fault._tag)

/** Times are in milliseconds from the start. Nodes are numbered in the order of `starts`. */
export type NodeFault = { readonly at: number } & (
  | { readonly _tag: "Kill" | "PowerLoss" | "Signal" | "CrashRank" | "BreakDevice"; readonly node: number }
  /** These nodes reach only each other. */
  | { readonly _tag: "Partition"; readonly nodes: ReadonlyArray<number>; readonly lasts: number }
  /** One way between two nodes is blocked, and both still reach the store. */
  | { readonly _tag: "OneWay"; readonly nodes: readonly [number, number]; readonly lasts: number }
  /** These nodes reach all but the store. */
  | { readonly _tag: "NoStore"; readonly nodes: ReadonlyArray<number>; readonly lasts: number }
  | { readonly _tag: "StoreOutage"; readonly lasts: number }
  | StoreFault
)

export interface NodeScenario {
  /** `hosted`: node 0 hosts the store. `etcd`: the store is a host of its own, and misses a node only by its lease. */
  readonly store: "hosted" | "etcd"
  readonly minNodes: number
  readonly maxNodes: number
  /** When each node starts, with how many workers, and how wrong its clock is. */
  readonly starts: ReadonlyArray<{ readonly at: number; readonly workers: number; readonly skew: number }>
  readonly maxRestarts: number
  readonly maxDelay: number
  readonly stepMillis: number
  /** The first attempt to be training at this time finishes. */
  readonly finishAt: number
  readonly faults: ReadonlyArray<NodeFault>
  /** The store refuses a longer value. */
  readonly largestRequest?: number
}

export const nodeTimeout = 10_000
export const etcdOutageLimit = 30_000
export const gracePeriod = 30_000
export const forever = 36_000_000
const troubledMillis = 60_000

const drawFault = Effect.fnUntraced(function* (count: number, store: NodeScenario["store"], after: number) {
  // Faults that come close together find the races.
  const at = after + (yield* between(0, yield* oneOf(50, 1000, nodeTimeout * 1.2, troubledMillis / 3)))
  const node = yield* between(0, count - 1)
  const other = (node + (yield* between(1, count - 1))) % count
  const lasts = yield* between(1, yield* oneOf(nodeTimeout / 2, nodeTimeout * 1.5, 2 * troubledMillis))
  return yield* oneOf<NodeFault>(
    { _tag: yield* oneOf("Kill", "PowerLoss"), at, node },
    { _tag: yield* oneOf("Signal", "CrashRank", "BreakDevice"), at, node },
    { _tag: "Partition", at, nodes: [node], lasts },
    { _tag: "Partition", at, nodes: [node, other], lasts },
    { _tag: "OneWay", at, nodes: [node, other], lasts },
    { _tag: store === "etcd" ? "NoStore" : "Partition", at, nodes: [node], lasts },
    store === "etcd" ? { _tag: "StoreOutage", at, lasts } : { _tag: "Kill", at, node }
  )
})

const drawStoreFault = Effect.fnUntraced(function* (near: number) {
  const at = Math.max(0, near + (yield* between(-1000, yield* oneOf(100, 2000, troubledMillis))))
  const lasts = yield* oneOf(yield* between(1, nodeTimeout), yield* between(1, 2 * troubledMillis), forever)
  return yield* oneOf<StoreFault>(
    { _tag: "SlowStore", at, lasts, delay: yield* between(1, yield* oneOf(250, 3000, 2 * etcdOutageLimit)) },
    { _tag: "FullStore", at, lasts },
    { _tag: yield* oneOf("ReadOnlyStore", "StuckWrites"), at, lasts },
    { _tag: yield* oneOf("Compaction", "SilentWatches"), at, lasts: 0 }
  )
})

export const drawNodeScenario: Effect.Effect<NodeScenario> = Effect.gen(function* () {
  const count = yield* between(2, 6)
  const store = yield* oneOf("hosted", "etcd", "etcd")
  const maxNodes = yield* between(Math.max(1, count - 2), count)
  const starts = yield* Effect.replicateEffect(
    Effect.all({
      at: Effect.flatMap(chance(0.25), (late) => between(0, late ? troubledMillis / 2 : 500)),
      workers: between(1, 2),
      skew: between(0, 1e9)
    }),
    count
  )
  const faults: Array<NodeFault> = []
  for (let left = yield* between(0, 3); left > 0; left--) {
    faults.push(yield* drawFault(count, store, faults.at(-1)?.at ?? (yield* between(0, 10_000))))
  }
  const scenario: NodeScenario = {
    store,
    starts,
    faults,
    maxNodes,
    minNodes: yield* between(1, maxNodes),
    maxRestarts: yield* oneOf(0, 1, 2, 100, 100, 100),
    maxDelay: yield* oneOf(0, 5, 200),
    stepMillis: 5000,
    finishAt: troubledMillis + 2 * nodeTimeout
  }
  if (store === "hosted" || (yield* chance(0.5))) return scenario
  return { ...scenario, faults: [...faults, yield* drawStoreFault(faults.at(-1)?.at ?? 0)] }
})
