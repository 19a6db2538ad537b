/** Whether the nodes' memory has room for one more snapshot. */
import * as Effect from "effect/Effect"
import type { Part } from "../../../../services/protocol/snapshot.js"
import type { Header, HolderError } from "../../../../services/SnapshotStore.js"
import { type Context, onEachNode } from "./context.js"
import { isOwn, sizeOf } from "./inventory.js"

/** Two buffers take turns. More let snapshots go on while one is being copied to another node, or to disk. */
const buffers = { least: 2, most: 4 }

/** The share of its free memory that a node may give to the buffers that are needed, and to each one beyond them. */
const share = { needed: 0.8, further: 0.5 }

/** `spares` is by node: buffers for its ranks, if they need new ones. `later` is no room until a snapshot is let go. */
export type Room = { readonly spares: ReadonlyArray<ReadonlyArray<string>> } | "later" | { readonly lack: string }

const megabytes = (bytes: number) => `${Math.ceil(bytes / 2 ** 20)} MB`

export const makeRoom = ({ holders, watch }: Context) => {
  let allocated = 0
  /** It takes the snapshots that must be kept, and each node's parts in the last one. */
  const find = Effect.fnUntraced(function* (
    kept: ReadonlyArray<Header>,
    parts: ReadonlyArray<ReadonlyArray<Part>>
  ): Effect.fn.Return<Room, HolderError> {
    const inUse = kept.filter(({ attempt }) => attempt === watch.attempt.number).length
    if (inUse < allocated) return { spares: [] }
    if (allocated >= buffers.most) return "later"
    const isNeeded = allocated < buffers.least
    // An earlier attempt's snapshot makes way for the second buffer.
    const copies = allocated === 0 && kept.length === 0 ? buffers.least : 1
    const free = yield* onEachNode(holders, (holder) => holder.headroom({}))
    for (const [node, { bytes }] of free.entries()) {
      const mirrored = parts.length > 1 ? (parts.at(node - 1)?.filter(isOwn) ?? []) : []
      const need = copies * sizeOf([...(parts[node] ?? []), ...mirrored])
      if (need <= bytes * (isNeeded ? share.needed : share.further)) continue
      const host = watch.attempt.nodes[node]?.host
      return isNeeded
        ? { lack: `they need ${megabytes(need)} of memory on ${host}, which has ${megabytes(bytes)} left` }
        : "later"
    }
    const { nodes } = watch.attempt
    const recycled = yield* onEachNode(holders, (holder, node) => holder.recycle({ count: nodes[node]?.size ?? 0 }))
    allocated++
    return { spares: recycled.map(({ paths }) => paths) }
  })
  return { find, needsBuffers: () => allocated < buffers.least }
}
