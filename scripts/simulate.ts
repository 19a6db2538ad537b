// npm run simulate -- [--nodes | --snapshots | --deadlines] [COUNT [FIRST_SEED]]. With a count of 1, the seed's transcript is printed too.
// Every tenth seed also runs its checkpoint scenario, which takes longer.
import * as Effect from "effect/Effect"
import { simulate } from "../src/programs/testing/simulate.js"
import { simulateCheckpoints } from "../test/simulation/checkpoints/simulate.js"
import { simulateDeadlines } from "../test/simulation/deadlines.js"
import { simulateNodes } from "../test/simulation/nodes/simulate.js"
import { simulateSnapshots } from "../test/simulation/snapshots.js"

const others = { "--nodes": simulateNodes, "--snapshots": simulateSnapshots, "--deadlines": simulateDeadlines }
const chosen = Object.entries(others).find(([flag]) => flag === process.argv[2])?.[1]
const [count = chosen ? 1000 : 10_000, first = 0] = process.argv.slice(chosen ? 3 : 2).map(Number)
if (!Number.isSafeInteger(count) || !Number.isSafeInteger(first) || count < 1) {
  console.error("Usage: npm run simulate -- [--nodes | --snapshots | --deadlines] [COUNT [FIRST_SEED]]")
  process.exit(2)
}

let failed = 0
for (let seed = first; seed < first + count; seed++) {
  const kinds = chosen ? [chosen] : seed % 10 ? [simulate] : [simulate, simulateCheckpoints]
  const runs = await Effect.runPromise(Effect.forEach(kinds, (kind) => kind(seed)))
  const [transcript, violations] = [runs.flatMap((run) => run.transcript), runs.flatMap((run) => run.violations)]
  if (count === 1) console.log(transcript.join("\n"))
  for (const violation of violations) console.log(`seed ${seed}: ${violation}`)
  if (violations.length > 0) failed++
}
console.log(`${count - failed} passed, ${failed} failed`)
process.exitCode = failed > 0 ? 1 : 0
