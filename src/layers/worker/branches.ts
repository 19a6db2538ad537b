import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as FiberRef from "effect/FiberRef"
import * as Option from "effect/Option"
import type { Branch } from "../../services/protocol/collective.js"

/*
 * Which item of a concurrent `Effect.all` or `Effect.forEach` a fiber works for. Effect does not say, but it shows in
 * who forks the fiber: a helper fiber forks the first items on the caller's behalf, and each item that ends forks the
 * next. Any other fiber is forked by its own parent.
 */

export type AnyFiber = Fiber.RuntimeFiber<unknown, unknown>

/** The items of one `Effect.all`. `width` of them began at once. */
interface Items {
  count: number
  width: number
}

interface Lineage {
  readonly parent: Lineage | undefined
  /** The items that the fiber is in, from the outermost. */
  readonly within: ReadonlyArray<{ readonly index: number; readonly of: Items }>
  readonly isItem: boolean
  /** Those that it is one of, or else those that it forks as a helper. */
  items: Items | undefined
  forks: number
}

const fork = (parent: Lineage | undefined): Lineage | undefined => {
  if (parent === undefined) return undefined
  parent.forks++
  const forker = Option.getOrUndefined(Fiber.getCurrentFiber())?.getFiberRef(lineage)
  if (forker?.parent !== parent) return { parent, within: parent.within, isItem: false, items: undefined, forks: 0 }
  forker.items ??= { count: 0, width: 0 }
  const { items } = forker
  if (!forker.isItem) items.width++
  return { parent, within: [...parent.within, { index: ++items.count, of: items }], isItem: true, items, forks: 0 }
}

const lineage: FiberRef.FiberRef<Lineage | undefined> = FiberRef.unsafeMake(undefined, { fork, join: (own) => own })

/** Follows the fibers that a worker forks. */
export const withBranches = <A, E, R>(worker: Effect.Effect<A, E, R>): Effect.Effect<A, E, R> =>
  Effect.locallyWith(worker, lineage, () => ({
    parent: undefined,
    within: [],
    isItem: false,
    items: undefined,
    forks: 0
  }))

export const forksOf = (fiber: AnyFiber | undefined): number => fiber?.getFiberRef(lineage)?.forks ?? 0

export const branchOf = (fiber: AnyFiber): Branch | undefined => {
  const within = fiber.getFiberRef(lineage)?.within
  if (within === undefined || within.length === 0) return undefined
  return { item: within.map(({ index }) => index).join("."), of: within.map(({ of }) => of.width).join(".") }
}
