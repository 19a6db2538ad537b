import { spawnSync } from "node:child_process"
import { readdirSync, readFileSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { fileURLToPath } from "node:url"
import * as FastCheck from "effect/FastCheck"
import { python } from "../../support/tools.js"

const near = (path: string) => fileURLToPath(new URL(path, import.meta.url))

const stages = [
  "before the save",
  "on entering",
  "in the middle of its file",
  "with its file written",
  "after the commit"
]
const ranks = 2

export interface Tally {
  /** How many kills struck, by victim and place. */
  readonly kills: Map<string, number>
  readonly commits: number
  /** Each lost or torn checkpoint, and anything else that should not happen. */
  readonly faults: ReadonlyArray<string>
}

/**
 * Runs one job over and over in one run folder, killing a writer or the supervisor each time, until `wanted` kills
 * have struck. It goes through every place of a save in a seeded order: the writers' stages, and each of the
 * supervisor's file operations. Every run checks what the one before left.
 */
export const killSaves = (folder: string, wanted: number, seed: number): Tally => {
  const lines = (file: string) => readFileSync(join(folder, file), "utf8").split("\n").slice(0, -1)
  const faults: Array<string> = []
  const kills = new Map<string, number>()
  const committed = new Set<number>()
  const scoreOf = (step: number) => ((step * 37) % 101) + step / 10
  let runs = 0

  const run = (kill: Record<string, string>) => {
    const name = `run-${runs++}`
    writeFileSync(join(folder, "ledger"), "")
    const flags = ["--run-dir=run", `--nproc-per-node=${ranks}`, "--keep-checkpoints=1", "--checkpoint-score=score"]
    const { status, stderr } = spawnSync(
      process.execPath,
      ["--import", near("hook.mjs"), near("../../../dist/cli/bin.js"), ...flags, near("writer.py"), name],
      { cwd: folder, env: { ...process.env, PYTHON_EXEC: python, KILL_RUN: name, ...kill }, encoding: "utf8" }
    )
    const fault = (what: string) => faults.push(`${name} ${JSON.stringify(kill)}: ${what}`)
    const ledger = lines("ledger").map((line) => line.split(" "))
    const of = (word: string) => ledger.filter(([first]) => first === word).map((words) => words.at(-1) ?? "")
    const struck = of("killed").length > 0
    const resumed = new Set(of("resumed").map(Number))
    const newest = Math.max(0, ...committed)

    if (resumed.size > 1) fault(`the ranks resumed from different steps: ${[...resumed]}`)
    for (const step of resumed) if (step < newest) fault(`lost: resumed from ${step}, though ${newest} was committed`)
    for (const torn of of("torn")) fault(`torn: ${torn}`)
    if (/skipping|cannot be used|not saved/.test(stderr) || (!struck && status !== 0)) fault(stderr)
    for (const step of of("committed")) committed.add(Number(step))
    const stored = readdirSync(join(folder, "run/checkpoints")).flatMap((it) => it.match(/-step-(\d+)$/)?.[1] ?? [])
    const best = (steps: Iterable<number>) => Math.max(...[...steps].map(scoreOf))
    if (best(stored.map(Number)) < best(committed)) fault("lost: the best checkpoint is gone")
    return struck
  }

  // The second run has all the operations: it finds an index, and retention has something to delete.
  run({})
  run({})
  const places = ["writer", "supervisor"].flatMap((victim) => [
    ...stages.map((stage) => ({ KILL_VICTIM: victim, KILL_STAGE: stage, KILL_AT: "" })),
    ...lines("operations").map((_, at) => ({ KILL_VICTIM: victim, KILL_STAGE: "", KILL_AT: `${at}` }))
  ])
  const orders = FastCheck.shuffledSubarray(places, { minLength: places.length })
  let count = 0
  for (const place of FastCheck.sample(orders, { seed, numRuns: 2 + Math.ceil(wanted / 10) }).flat()) {
    if (count === wanted) break
    if (!run({ ...place, KILL_RANK: `${runs % ranks}` })) continue
    count++
    const where = place.KILL_STAGE || `at ${lines("operations")[Number(place.KILL_AT)]}`
    const label = `${place.KILL_VICTIM} ${where.replace(/work-\w+/, "work").replace(/(run-)?\d+/g, "N")}`
    kills.set(label, (kills.get(label) ?? 0) + 1)
  }
  run({})
  const left = readdirSync(join(folder, "run/checkpoints")).filter((name) => !/^(index|failures|ranking)\./.test(name))
  if (left.length > 2) faults.push(`left behind: ${left}`)
  return { kills, commits: committed.size, faults }
}
