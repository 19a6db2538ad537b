// Runs the benchmarks of this folder, one after another: `npm run bench -- [--runs N] [name...]`.
import { mkdtempSync, readdirSync, realpathSync, rmSync } from "node:fs"
import { availableParallelism, cpus, loadavg, tmpdir } from "node:os"
import { join } from "node:path"
import { parseArgs } from "node:util"
import type { Benchmark } from "./support/benchmark.js"
import { endAll } from "./support/process.js"
import { formatTable } from "./support/table.js"

const suffix = ".bench.ts"
const known = readdirSync(new URL(".", import.meta.url))
  .filter((file) => file.endsWith(suffix))
  .map((file) => file.slice(0, -suffix.length))

const { values, positionals } = parseArgs({ options: { runs: { type: "string" } }, allowPositionals: true })
const runs = values.runs === undefined ? undefined : Number(values.runs)
const refuse = (problem: string): never => {
  console.error(`${problem}\nUsage: npm run bench -- [--runs N] [${known.join(" | ")}]...`)
  process.exit(2)
}
if (runs !== undefined && !(Number.isInteger(runs) && runs > 0)) refuse("--runs takes a whole number above 0.")
for (const name of positionals) if (!known.includes(name)) refuse(`There is no benchmark named "${name}".`)

const load = loadavg()[0] ?? 0
console.log(`${availableParallelism()} cores (${cpus()[0]?.model}), Node ${process.version}, load ${load.toFixed(1)}`)
if (load > availableParallelism()) console.log("The machine is busy, so these times mean little.")

for (const name of positionals.length > 0 ? positionals : known) {
  const benchmark: Benchmark = (await import(`./${name}.bench.js`)).default
  const folder = realpathSync(mkdtempSync(join(tmpdir(), "regroup-bench-")))
  const began = performance.now()
  console.log(`\n## ${name}: ${benchmark.title}\n`)
  try {
    console.log(formatTable(await benchmark.run({ runs: runs ?? benchmark.runs, folder })))
    console.log(`\n(${runs ?? benchmark.runs} runs in ${((performance.now() - began) / 1000).toFixed(0)} s)`)
  } catch (error) {
    console.error(error)
    process.exitCode = 1
  } finally {
    await endAll()
    rmSync(folder, { recursive: true, force: true, maxRetries: 3 })
  }
}
