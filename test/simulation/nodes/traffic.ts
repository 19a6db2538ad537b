import { play } from "./simulate.js"

const jobMillis = 1000

/** Counts the traffic of a job on etcd that trains for one second, and may lose its first node half-way. */
export const measureTraffic = (job: { readonly nodes: number; readonly steps: number; readonly loseNode: boolean }) =>
  play(
    {
      store: "etcd",
      minNodes: job.nodes - 1,
      maxNodes: job.nodes,
      // The others start at one instant, which is the hardest case.
      starts: Array.from({ length: job.nodes }, (_, node) => ({ at: Math.min(node, 1), workers: 1, skew: node })),
      maxRestarts: 100,
      maxDelay: 0,
      stepMillis: jobMillis / job.steps,
      finishAt: jobMillis,
      faults: job.loseNode ? [{ _tag: "Kill", node: 0, at: jobMillis / 2 }] : []
    },
    0
  )
