import type { Benchmark } from "./support/benchmark.js"
import { regroup, worker } from "./support/process.js"

export default {
  title: "save and commit one small file, with retention by score",
  runs: 100,
  run: async ({ runs, folder }) => {
    const commits = async (stored: number): Promise<Array<number>> => {
      const flags = [`--run-dir=${stored}`, `--keep-checkpoints=${stored}`, "--checkpoint-score=score"]
      // The same number of saves comes first in both, so that the supervisor's code is equally warm.
      const job = regroup([...flags, worker("commits.py"), "1000", `${runs}`], { cwd: folder })
      return JSON.parse((await job.succeeded()).match(/^times (.*)/m)?.[1] ?? "")
    }
    return [
      { label: "100 stored", samples: await commits(100), unit: "ms" },
      { label: "1,000 stored", samples: await commits(1000), unit: "ms", versus: "100 stored", target: "about 1x" }
    ]
  }
} satisfies Benchmark
