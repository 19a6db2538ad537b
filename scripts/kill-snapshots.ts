// Kills ranks, nodes and supervisors of a job that snapshots: npx tsx scripts/kill-snapshots.ts [KILLS] [SEED]
// It runs the built command, so `npm run build` comes first.
import { mkdtempSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { Effect, Random } from "effect"
import { killTraining, type Victim } from "../test/snapshots/kills.js"

const [wanted = 500, seed = 1] = process.argv.slice(2).map(Number)
// A new node must import torch, which takes ten times as long as a restart.
const victimOf = (_: unknown, n: number): Victim =>
  n % 25 === 0 ? "supervisors" : n % 25 < 3 ? "node" : n % 25 < 4 ? "starting rank" : "rank"
const victims = [...Effect.runSync(Random.make(seed).shuffle(Array.from({ length: wanted }, victimOf)))]

const folder = mkdtempSync(join(tmpdir(), "regroup-kills-"))
const { faults, lost, steps } = await killTraining(folder, victims, seed)
for (const [victim, each] of Object.entries(lost)) {
  const mean = each.reduce((sum, count) => sum + count, 0) / each.length
  if (each.length > 0)
    console.log(`${victim}: ${each.length} kills lost ${mean.toFixed(1)} steps each, at most ${Math.max(...each)}`)
}
console.log(`${wanted} kills in ${steps} steps, ${faults.length} faults (seed ${seed})`)
for (const fault of faults) console.error(fault)
if (faults.length > 0) {
  console.error(`The run folder is kept in ${folder}`)
  process.exitCode = 1
} else rmSync(folder, { recursive: true })
