import { ownerOf, ownPart, type Part, sharedPart, sliceOf } from "../../../../services/protocol/snapshot.js"
import { type Header, type Inventory, idOf } from "../../../../services/SnapshotStore.js"

/** A part, and the nodes that hold it. */
export interface Located extends Part {
  readonly nodes: ReadonlyArray<number>
}

/** A snapshot of which no part is missing. */
export interface Whole {
  readonly header: Header
  /** By rank. */
  readonly own: ReadonlyArray<Located>
  /** Each is all of the shared state: nodes with different numbers of ranks cut it differently. */
  readonly cuts: ReadonlyArray<ReadonlyArray<Located>>
}

export const sizeOf = (parts: ReadonlyArray<Part>): number => parts.reduce((sum, { size }) => sum + size, 0)

export const isOwn = ({ name }: Part): boolean => ownerOf(name) !== undefined

const all = (parts: ReadonlyMap<string, Located>, count: number, nameOf: (index: number) => string) => {
  const found = Array.from({ length: count }, (_, index) => parts.get(nameOf(index)) ?? []).flat()
  return found.length === count ? found : undefined
}

/**
 * The newest snapshot that the nodes have between them, with each own part on `copies` nodes. One with no shared state
 * still has its slices, empty.
 */
export const newestWhole = (
  inventories: ReadonlyArray<Pick<Inventory, "snapshots">>,
  copies = 1
): Whole | undefined => {
  const snapshots = new Map<string, { header: Header; parts: Map<string, Part & { nodes: Array<number> }> }>()
  for (const [node, inventory] of inventories.entries()) {
    for (const { header, parts } of inventory.snapshots) {
      const snapshot = snapshots.get(idOf(header)) ?? { header, parts: new Map() }
      snapshots.set(idOf(header), snapshot)
      for (const { name, size } of parts)
        snapshot.parts.get(name)?.nodes.push(node) ?? snapshot.parts.set(name, { name, size, nodes: [node] })
    }
  }
  const newestFirst = [...snapshots.values()].sort(
    (a, b) => b.header.attempt - a.header.attempt || b.header.serial - a.header.serial
  )
  for (const { header, parts } of newestFirst) {
    const own = all(parts, header.worldSize, ownPart)
    const counts = new Set([...parts.keys()].flatMap((name) => sliceOf(name)?.of ?? []))
    const cuts = [...counts].map((of) => all(parts, of, (index) => sharedPart({ index, of }))).filter((cut) => !!cut)
    if (own?.every(({ nodes }) => nodes.length >= copies) && cuts.length > 0) return { header, own, cuts }
  }
  return undefined
}

/** The cut that the node has itself, if any. */
export const cutFor = ({ cuts }: Whole, node: number): ReadonlyArray<Located> =>
  cuts.find((cut) => cut.every(({ nodes }) => nodes.includes(node))) ?? cuts[0] ?? []
