import { appendFileSync, mkdirSync } from "node:fs"
import { join } from "node:path"
import { Context, Duration, Effect, Layer } from "effect"
import { UserExceptionWithTraceback } from "../src/errors/worker.js"
import * as FileJournal from "../src/layers/journal/FileJournal.js"
import { Journal } from "../src/services/Journal.js"
import { type Benchmark, median, type Row, timed } from "./support/benchmark.js"
import { regroup } from "./support/process.js"

const nodes = [{ host: "node", firstRank: 0, size: 8 }]
const error = new UserExceptionWithTraceback({
  ranks: [1],
  host: "node",
  summary: "ValueError",
  traceback: "frame\n".repeat(400)
})
const outcome = { _tag: "Failed", error, casualties: [0], retry: "policy", stacks: [], notes: [] } as const

/** A run of 100 attempts, nearly all of whose events are reports. */
const writeRun = (folder: string, events: number) => {
  mkdirSync(join(folder, "events"), { recursive: true })
  let at = 1.7e12
  const line = (event: object) => `${JSON.stringify({ version: 1, at: at++, ...event })}\n`
  for (let attempt = 0; attempt < 100; attempt++) {
    const report = (_: unknown, n: number) =>
      line({
        _tag: "Reported",
        attempt,
        rank: n % 8,
        step: (attempt * events) / 1000 + (n >> 3),
        metrics: { loss: Math.random(), rate: 1e-3 }
      })
    const lines = [
      line({ _tag: "AttemptStarted", attempt, worldSize: 8, nodes }),
      ...Array.from({ length: events / 100 - 3 }, report),
      line({
        _tag: "AttemptDecided",
        attempt,
        verdict: { outcome: { ...outcome, error: { ...error } }, restartAfter: 0 }
      }),
      line({ _tag: "AttemptEnded", attempt })
    ]
    appendFileSync(join(folder, "events", "node.jsonl"), lines.join(""))
  }
}

/** Makes the command print its own peak memory as it exits. */
const NODE_OPTIONS = `--import=data:text/javascript,${encodeURIComponent('process.on("exit",()=>console.error("peak",process.resourceUsage().maxRSS))')}`

/** What the journal adds to each of 500 restarts, in milliseconds. */
const restartCosts = (directory: string) =>
  Effect.gen(function* () {
    const { record } = Context.get(yield* Layer.build(FileJournal.layer({ directory })), Journal)
    const restart = (attempt: number) =>
      Effect.all([
        record({ _tag: "AttemptStarted", attempt, worldSize: 8, nodes }),
        record({ _tag: "AttemptDecided", attempt, verdict: { outcome, restartAfter: Duration.zero } }),
        record({ _tag: "AttemptEnded", attempt })
      ])
    const costs = yield* Effect.forEach(Array(500).keys(), (attempt) => Effect.timed(restart(attempt)))
    return costs.map(([cost]) => Duration.toMillis(cost))
  }).pipe(Effect.scoped, Effect.runPromise)

export default {
  title: "The journal: reading a long one, and writing over many restarts",
  runs: 1,
  run: async ({ folder, runs }) => {
    const rows = new Map<string, Row>()
    const add = (label: string, unit: string, sample: number, more: Partial<Row> = {}) =>
      rows.set(label, { label, unit, samples: [...(rows.get(label)?.samples ?? []), sample], ...more })
    const sizes = { "100,000": 1e5, "1,000,000": 1e6 }
    for (const [name, events] of Object.entries(sizes)) writeRun(join(folder, name), events)
    for (let run = 0; run < runs; run++) {
      for (const command of ["status", "report"]) {
        for (const name of Object.keys(sizes)) {
          const job = regroup([command, name], { cwd: folder, env: { NODE_OPTIONS } })
          const long = name !== "100,000"
          add(`${command}, ${name} events`, "ms", await timed(job.succeeded), long ? { target: "seconds" } : {})
          const peak = Number(/peak (\d+)/.exec(job.output())?.[1]) / 1024
          add(
            `${command}, ${name} events: peak memory`,
            "MB",
            peak,
            long ? { versus: `${command}, 100,000 events: peak memory`, target: "flat" } : {}
          )
        }
      }
      const costs = await restartCosts(join(folder, `restarts-${run}`))
      add("writing, restarts 1 to 100", "ms", median(costs.slice(0, 100)))
      add("writing, restarts 401 to 500", "ms", median(costs.slice(400)), { versus: "writing, restarts 1 to 100" })
    }
    return [...rows.values()]
  }
} satisfies Benchmark
