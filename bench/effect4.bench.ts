import { cpSync } from "node:fs"
import { join } from "node:path"
import { linkEffect } from "../test/support/link.js"
import { alternate, type Benchmark, type Row } from "./support/benchmark.js"
import { start, worker } from "./support/process.js"

const entries = { 3: "effect-regroup", 4: "effect-regroup/v4" } as const

export default {
  title: "one allReduce of a number between 4 ranks, with Effect 3 and through the face for Effect 4",
  runs: 5,
  run: async ({ runs, folder }) => {
    for (const effect of [3, 4] as const) {
      linkEffect(join(folder, `${effect}`), effect)
      cpSync(worker("rounds.js"), join(folder, `${effect}`, "rounds.mjs"))
    }
    const rows: Array<Row> = []
    for (const [where, rounds] of [
      ["fibers", "5000"],
      ["processes", "3000"]
    ] as const) {
      const time = (effect: 3 | 4) => async (): Promise<{ micros: number; longest: number }> => {
        const args = ["rounds.mjs", entries[effect], where, rounds]
        return JSON.parse(await start(process.execPath, args, { cwd: join(folder, `${effect}`) }).succeeded())
      }
      const { core, face } = await alternate(runs, { core: time(3), face: time(4) })
      const versus = `${where}, Effect 3`
      rows.push(
        { label: versus, samples: core.map(({ micros }) => micros), unit: "µs" },
        { label: `${where}, Effect 4`, samples: face.map(({ micros }) => micros), unit: "µs", versus }
      )
      if (where !== "fibers") continue
      rows.push(
        { label: "longest wait of a timer, Effect 3", samples: core.map(({ longest }) => longest), unit: "ms" },
        {
          label: "longest wait of a timer, Effect 4",
          samples: face.map(({ longest }) => longest),
          unit: "ms",
          target: "at most 50 ms"
        }
      )
    }
    return rows
  }
} satisfies Benchmark
