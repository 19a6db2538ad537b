import { setTimeout as sleep } from "node:timers/promises"
import type { Benchmark } from "./support/benchmark.js"
import { cpuTime, type Launcher, memory, regroup, torchrun, worker } from "./support/process.js"

const restarts = 500

export default {
  title: "the supervisor's own memory and CPU",
  runs: 3,
  run: async ({ runs, folder }) => {
    const idle = async (launcher: Launcher) => {
      const job = launcher(["--nproc-per-node=8", "--max-restarts=3", worker("idle.py")], { cwd: folder })
      await job.until((output) => output.match(/idle\n/g)?.length === 8)
      await sleep(2000)
      const cpu: Array<number> = []
      for (let run = 0; run < runs; run++) {
        const [used, began] = [cpuTime(job.pid), performance.now()]
        await sleep(4000)
        cpu.push((100 * (cpuTime(job.pid) - used)) / (performance.now() - began))
      }
      const resident = [memory(job.pid)]
      await job.end()
      return { cpu, resident }
    }
    const [peer, ours] = await Promise.all([idle(torchrun), idle(regroup)])

    const flags = ["--nproc-per-node=2", "--max-restarts=-1", "--restart-backoff=off"]
    const job = regroup([...flags, worker("crash.py"), `${restarts}`], { cwd: folder })
    const growth = []
    for (let n = 100; n <= restarts; n += 100) {
      await job.until((output) => output.includes(`restart ${n};`))
      growth.push({ label: `Regroup's memory after ${n} restarts`, samples: [memory(job.pid)], unit: "MB" })
    }

    const versus = "torchrun's memory"
    return [
      { label: versus, samples: peer.resident, unit: "MB" },
      { label: "Regroup's memory", samples: ours.resident, unit: "MB", versus, target: "at most 0.4x" },
      ...growth.map((row) => ({ ...row, versus, target: "flat" })),
      { label: "torchrun's CPU, 8 idle ranks", samples: peer.cpu, unit: "% of a core" },
      { label: "Regroup's CPU, 8 idle ranks", samples: ours.cpu, unit: "% of a core", target: "under 0.5%" }
    ]
  }
} satisfies Benchmark
