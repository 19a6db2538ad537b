import { PerformanceObserver } from "node:perf_hooks"
import * as Effect from "effect/Effect"
import * as FiberRef from "effect/FiberRef"
import * as Scheduler from "effect/Scheduler"
import type { Meter } from "./run.js"
import { play } from "./simulate.js"

const heapAfter = (collect: () => void) =>
  Effect.sync(() => {
    collect()
    return process.memoryUsage().heapUsed
  })

/**
 * A job on etcd that starts, takes steps, restarts after a rank's crash, takes more, and then loses its first node. Until
 * then that node leads and coordinates. Its CPU time is that of its own fibers, less the garbage collector's, which works
 * for all nodes. Its memory is the heap that its loss frees.
 */
export const measureLeader = Effect.fnUntraced(function* (nodes: number, workers: number, collect: () => void) {
  const turns: Array<readonly [from: number, to: number]> = []
  const collections: Array<PerformanceEntry> = []
  const observer = new PerformanceObserver((list) => collections.push(...list.getEntries()))
  observer.observe({ entryTypes: ["gc"] })
  let heapBytes = 0

  const timed = (base: Scheduler.Scheduler) =>
    Scheduler.make(
      (task, priority, fiber) => {
        const turn = () => {
          const from = performance.now()
          task()
          turns.push([from, performance.now()])
        }
        base.scheduleTask(turn, priority, fiber)
      },
      (fiber) => base.shouldYield(fiber)
    )
  const meter: Meter = {
    agent: (node) => (agent) => (node === 0 ? Effect.locallyWith(agent, FiberRef.currentScheduler, timed) : agent),
    loss: (ending) =>
      Effect.map(Effect.all([heapAfter(collect), ending, heapAfter(collect)]), ([before, , after]) => {
        heapBytes = before - after
      })
  }
  const { trace, violations } = yield* play(
    {
      store: "etcd",
      minNodes: nodes - 1,
      maxNodes: nodes,
      starts: Array.from({ length: nodes }, (_, node) => ({ at: Math.min(node, 1), workers, skew: node })),
      maxRestarts: 100,
      maxDelay: 0,
      stepMillis: 500,
      finishAt: 3000,
      faults: [
        { _tag: "CrashRank", node: 1, at: 1000 },
        { _tag: "PowerLoss", node: 0, at: 2750 }
      ]
    },
    0,
    meter
  )
  yield* Effect.sleep(10)
  observer.disconnect()

  let cpuMillis = 0
  for (const [from, to] of turns) {
    cpuMillis += to - from
    while (collections[0] !== undefined && collections[0].startTime < to) {
      const { duration, startTime } = collections.shift() ?? { duration: 0, startTime: 0 }
      if (startTime >= from) cpuMillis -= duration
    }
  }
  const sizes = trace.flatMap((entry) => (entry._tag === "AttemptStarted" && entry.node === 1 ? [entry.worldSize] : []))
  return { cpuMillis, heapBytes, sizes, violations }
})
