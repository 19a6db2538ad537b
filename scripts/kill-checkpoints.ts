// Kills a writer or the supervisor at every place of a save: npx tsx scripts/kill-checkpoints.ts [KILLS] [SEED]
// It runs the built command, so `npm run build` comes first.
import { mkdtempSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { killSaves } from "../test/checkpoints/kills/harness.js"

const [wanted = 200, seed = 1] = process.argv.slice(2).map(Number)
const folder = mkdtempSync(join(tmpdir(), "regroup-kills-"))
const { commits, faults, kills } = killSaves(folder, wanted, seed)

for (const label of [...kills.keys()].sort()) console.log(`${String(kills.get(label)).padStart(4)}  ${label}`)
const total = [...kills.values()].reduce((sum, count) => sum + count, 0)
console.log(`${total} kills, ${commits} commits, ${faults.length} faults (seed ${seed})`)
for (const fault of faults) console.error(fault)
if (faults.length > 0 || total !== wanted) {
  console.error(`The run folder is kept in ${folder}`)
  process.exitCode = 1
} else rmSync(folder, { recursive: true })
