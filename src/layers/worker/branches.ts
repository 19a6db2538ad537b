import * as Cause from "effect/Cause"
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

type AnyFiber = Fiber.RuntimeFiber<unknown, unknown>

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

/** A fiber of Effect 4's. Its calls each run in a fiber of their own here, which says nothing of their order. */
export interface Foreign {
  readonly forks: number
  readonly branch: () => Branch | undefined
  readonly wasInterrupted: () => boolean
  /** Whether its branch will be known only once it has yielded. */
  readonly isStarting: () => boolean
}

/** Who makes or runs a call. */
export type Caller = AnyFiber | Foreign

let foreign: Foreign | undefined

/** Calls that are made or begun during `act` are this caller's. */
export const onBehalfOf = <A>(caller: Foreign, act: () => A): A => {
  const outer = foreign
  foreign = caller
  try {
    return act()
  } finally {
    foreign = outer
  }
}

export const currentCaller = (): Caller | undefined => foreign ?? Option.getOrUndefined(Fiber.getCurrentFiber())

const isForeign = (caller: Caller): caller is Foreign => "isStarting" in caller

export const isStarting = (caller: Caller): boolean => isForeign(caller) && caller.isStarting()

export const wasInterrupted = (caller: Caller): boolean =>
  isForeign(caller) ? caller.wasInterrupted() : !Cause.isEmpty(caller.getFiberRef(FiberRef.interruptedCause))

export const forksOf = (caller: Caller | undefined): number =>
  (caller && (isForeign(caller) ? caller : caller.getFiberRef(lineage)))?.forks ?? 0

export const branchOf = (caller: Caller): Branch | undefined => {
  if (isForeign(caller)) return caller.branch()
  const within = caller.getFiberRef(lineage)?.within
  if (within === undefined || within.length === 0) return undefined
  return { item: within.map(({ index }) => index).join("."), of: within.map(({ of }) => of.width).join(".") }
}
