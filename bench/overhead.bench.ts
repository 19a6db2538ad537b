import { alternate, type Benchmark } from "./support/benchmark.js"
import { type Launcher, regroup, torchrun, worker } from "./support/process.js"

export default {
  title: "the step time of a healthy DDP job of 2 ranks",
  runs: 2,
  run: async ({ runs, folder }) => {
    const measure =
      (launcher: Launcher, ...flags: ReadonlyArray<string>) =>
      async (): Promise<{ step: number; probe: number }> => {
        const job = launcher(["--nproc-per-node=2", ...flags, worker("steps.py")], { cwd: folder })
        return JSON.parse((await job.succeeded()).match(/measured (.*)\n/)?.[1] ?? "")
      }
    const { peer, plain, preparing } = await alternate(runs, {
      peer: measure(torchrun),
      plain: measure(regroup),
      preparing: measure(regroup, "--max-restarts=3")
    })
    const steps = (label: string, results: typeof peer) => ({
      label,
      samples: results.map(({ step }) => step),
      unit: "ms"
    })
    return [
      steps("torchrun", peer),
      { ...steps("Regroup", plain), versus: "torchrun", target: "within 1%" },
      { ...steps("Regroup, while it prepares a template", preparing), versus: "torchrun" },
      { label: "the probe's CPU", samples: plain.map(({ probe }) => probe), unit: "% of a core", target: "under 1%" }
    ]
  }
} satisfies Benchmark
