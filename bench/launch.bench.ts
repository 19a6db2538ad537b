import { writeFileSync } from "node:fs"
import { join } from "node:path"
import { alternate, type Benchmark, timed } from "./support/benchmark.js"
import { type Launcher, regroup, torchrun } from "./support/process.js"

export default {
  title: "launch and finish workers that do nothing",
  runs: 5,
  run: async ({ runs, folder }) => {
    writeFileSync(join(folder, "empty.py"), "")
    const launch = (launcher: Launcher, workers: number) => () =>
      timed(launcher([`--nproc-per-node=${workers}`, "empty.py"], { cwd: folder }).succeeded)
    const four = await alternate(runs, { torchrun: launch(torchrun, 4), regroup: launch(regroup, 4) })
    const many = await alternate(Math.ceil(runs / 2), { 25: launch(regroup, 25), 256: launch(regroup, 256) })
    return [
      { label: "torchrun, 4", samples: four.torchrun, unit: "ms" },
      { label: "Regroup, 4", samples: four.regroup, unit: "ms", versus: "torchrun, 4", target: "at most 1/5" },
      { label: "Regroup, 25", samples: many[25], unit: "ms" },
      { label: "Regroup, 256", samples: many[256], unit: "ms", versus: "Regroup, 25", target: "at most 12x" }
    ]
  }
} satisfies Benchmark
