// npx tsx scripts/traffic.ts [NODES...]: the messages and store writes of simulated jobs, as docs/cluster.md has them.
import * as Effect from "effect/Effect"
import { measureTraffic } from "../test/simulation/nodes/traffic.js"

const sizes = process.argv.length > 2 ? process.argv.slice(2).map(Number) : [10, 100, 1000]
if (!sizes.every((size) => Number.isInteger(size) && size >= 3)) {
  console.error("Usage: npx tsx scripts/traffic.ts [NODES...], each at least 3")
  process.exit(2)
}
const rows = []
for (const nodes of sizes) {
  for (const loseNode of [false, true]) {
    const { violations, traffic } = await Effect.runPromise(measureTraffic({ nodes, steps: 1, loseNode }))
    if (violations.length > 0) process.exitCode = 1
    rows.push({ nodes, loseNode, ...traffic, violations: violations.length })
  }
}
console.table(rows)
