// node --expose-gc --max-old-space-size=12000 --import tsx scripts/scale.ts [NODES...]
// How the leading node's CPU time and memory grow, in simulated jobs of 8 ranks a node, as docs/cluster.md has it.
import * as Effect from "effect/Effect"
import { measureLeader } from "../test/simulation/nodes/scale.js"

const workers = 8
const sizes = process.argv.length > 2 ? process.argv.slice(2).map(Number) : [128, 512, 2048]
const collect = globalThis.gc
if (collect === undefined || !sizes.every((size) => Number.isInteger(size) && size >= 3)) {
  console.error("Usage: node --expose-gc --import tsx scripts/scale.ts [NODES...], each at least 3")
  process.exit(2)
}
// The first run pays for compiling.
await Effect.runPromise(measureLeader(32, workers, collect))
for (const nodes of sizes) {
  const { cpuMillis, heapBytes, sizes, violations } = await Effect.runPromise(measureLeader(nodes, workers, collect))
  const ranks = nodes * workers
  const cpu = `${(cpuMillis / 1000).toFixed(2)} s of CPU (${(cpuMillis / ranks).toFixed(2)} ms a rank)`
  const heap = `${(heapBytes / 1e6).toFixed(1)} MB (${(heapBytes / 1000 / ranks).toFixed(1)} KB a rank)`
  console.log(`${nodes} nodes, with attempts of ${sizes.join(", ")} ranks: ${cpu}, ${heap}`, ...violations)
  if (violations.length > 0) process.exitCode = 1
}
