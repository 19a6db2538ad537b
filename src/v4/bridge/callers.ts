/**
 * What the core must know of a worker's fibers to tell its concurrent calls apart: see src/layers/worker/branches.ts.
 * A concurrent `Effect.all` or `Effect.forEach` forks its first items in one step, and then blocks on a Set of them.
 */
import * as Context from "effect4/Context"
import * as Exit from "effect4/Exit"
import * as Fiber from "effect4/Fiber"
import * as Supervisor from "effect4/Supervisor"
import type { Foreign } from "../../layers/worker/branches.js"

type AnyFiber = Fiber.Fiber<unknown, unknown>

/** The fibers that `parent` forked in one step. They are items, and have a `width`, once it has blocked on them. */
interface Siblings {
  readonly parent: AnyFiber
  readonly step: number
  count: number
  width: number | undefined
}

/** Where a fiber stands among its siblings, and where their parent stands. */
interface Lineage {
  readonly index: number
  readonly siblings: Siblings
  readonly above: Lineage | undefined
}

const isForking = ({ parent, step, width }: Siblings) => width === undefined && parent.currentOpCount === step

class Caller implements Foreign {
  readonly fiber: AnyFiber | undefined
  lineage: Lineage | undefined
  /** Those that it forked last. */
  children: Siblings | undefined
  forks = 0

  constructor(fiber: AnyFiber | undefined) {
    this.fiber = fiber
  }

  branch() {
    const items: Array<Lineage> = []
    for (let at = this.lineage; at !== undefined; at = at.above) if (at.siblings.width !== undefined) items.unshift(at)
    if (items.length === 0) return undefined
    return {
      item: items.map(({ index }) => index).join("."),
      of: items.map(({ siblings }) => siblings.width).join(".")
    }
  }

  isStarting() {
    for (let at = this.lineage; at !== undefined; at = at.above) if (isForking(at.siblings)) return true
    return false
  }

  wasInterrupted() {
    const exit = this.fiber?.pollUnsafe()
    return exit !== undefined && Exit.hasInterrupts(exit)
  }
}

const callers = new WeakMap<AnyFiber, Caller>()

/** `Effect.forEach` makes its later items outside any fiber. */
const nobody = new Caller(undefined)

const find = (fiber: AnyFiber) => {
  const caller = callers.get(fiber) ?? new Caller(fiber)
  callers.set(fiber, caller)
  return caller
}

export const callerOf = (fiber: AnyFiber | undefined): Foreign => (fiber === undefined ? nobody : find(fiber))

/** Only items, and those that may still prove to be, are kept: a chain of plain forks may be endless. */
const withoutPlainForks = (lineage: Lineage | undefined): Lineage | undefined =>
  lineage === undefined || lineage.siblings.width !== undefined || isForking(lineage.siblings) ? lineage : lineage.above

const follower: Supervisor.Supervisor = {
  onStart: (fiber, parent) => {
    // A race gives its fibers no parent.
    if (parent === undefined) {
      const current = Fiber.getCurrent()
      if (current !== undefined) find(fiber).lineage = callers.get(current)?.lineage
      return
    }
    const forker = find(parent)
    forker.forks++
    if (forker.children === undefined || (forker.children.width === undefined && !isForking(forker.children))) {
      forker.children = { parent, step: parent.currentOpCount, count: 0, width: undefined }
    }
    const siblings = forker.children
    find(fiber).lineage = { index: ++siblings.count, siblings, above: withoutPlainForks(forker.lineage) }
  },
  onBlock: (fiber, blockedOn) => {
    const children = blockedOn instanceof Set ? callers.get(fiber)?.children : undefined
    if (children !== undefined && isForking(children)) children.width = children.count
  },
  onUnblock: (fiber) => {
    const caller = callers.get(fiber)
    if (caller !== undefined) caller.children = undefined
  },
  onEnd: () => {}
}

/** Fibers that start in this context are followed, and the application's own Supervisor still sees them. */
export const followingCallers = (context: Context.Context<never>): Context.Context<never> => {
  const own = Context.get(context, Supervisor.Supervisor)
  return Context.add(context, Supervisor.Supervisor, own === undefined ? follower : Supervisor.combine(own, follower))
}
