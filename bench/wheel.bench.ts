import { writeFileSync } from "node:fs"
import { join } from "node:path"
import { fileURLToPath } from "node:url"
import { alternate, type Benchmark, timed } from "./support/benchmark.js"
import { bin, python, start } from "./support/process.js"

export default {
  title: "launch 4 empty workers from npm's package, from the wheel, and through wrap",
  runs: 21,
  run: async ({ runs, folder }) => {
    const built = await start("npm", ["run", "wheel"], {
      cwd: fileURLToPath(new URL("..", import.meta.url))
    }).succeeded()
    const prefix = join(folder, "env")
    await start(python, ["-m", "venv", prefix]).succeeded()
    await start(join(prefix, "bin/pip"), ["install", "--no-index", built.match(/^\/.*\.whl$/m)?.[0] ?? ""]).succeeded()
    writeFileSync(join(folder, "empty.py"), "")
    const launch =
      (command: string, ...words: Array<string>) =>
      () =>
        timed(start(command, [...words, "--nproc-per-node=4", "empty.py"], { cwd: folder }).succeeded)
    const { npm, wheel, wrap } = await alternate(runs, {
      npm: launch(bin),
      wheel: launch(join(prefix, "bin/regroup")),
      wrap: launch(bin, "wrap", "--", "torchrun")
    })
    return [
      { label: "npm", samples: npm, unit: "ms" },
      { label: "the wheel", samples: wheel, unit: "ms", versus: "npm", target: "at most 50 ms more" },
      { label: "wrap -- torchrun", samples: wrap, unit: "ms", versus: "npm" }
    ]
  }
} satisfies Benchmark
