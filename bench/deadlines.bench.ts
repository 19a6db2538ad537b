import { mkdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import type { Benchmark } from "./support/benchmark.js"
import { regroup, worker } from "./support/process.js"

const healthy = ["evaluation", "evaluation-on-all", "compilation", "save", "loader", "service"]
const hangs = ["deadlock", "deadlock-on-all", "deadlock-in-loader", "poll", "gil", "stopped"]

/** A hang that lasts this long was missed. */
const patience = 400_000

export default {
  title: "auto deadlines on DDP jobs that pause for 4 minutes to work, and on jobs that hang",
  runs: 1,
  run: async ({ runs, folder }) => {
    const train = async (pause: string, run: number) => {
      const cwd = join(folder, `${pause}-${run}`)
      mkdirSync(cwd)
      const flags = ["--nproc-per-node=2", "--collective-timeout=auto", "--progress-timeout=auto", "--run-dir=run"]
      const job = regroup([...flags, worker("uneven.py"), pause], { cwd })
      const pausedAt = Number((await job.until((output) => /paused at (\d+)/.exec(output)))[1])
      await Promise.race([job.succeeded().catch(() => {}), sleep(patience, undefined, { ref: false })])
      const seconds = (Date.now() - pausedAt) / 1000
      await job.end()
      const { failure, status } = JSON.parse(readFileSync(join(cwd, "run/result.json"), "utf8"))
      if (status !== (hangs.includes(pause) ? "failed" : "succeeded")) console.error(`${pause}:\n${job.output()}`)
      return { pause, seconds, isHang: failure?.category === "hang", succeeded: status === "succeeded" }
    }

    const all: Array<Awaited<ReturnType<typeof train>>> = []
    // The jobs mostly wait, so they run side by side.
    for (let run = 0; run < runs; run++)
      all.push(...(await Promise.all([...healthy, ...hangs].map((pause) => train(pause, run)))))

    const alarms = all.filter(({ pause, succeeded }) => healthy.includes(pause) && !succeeded).length
    return [
      { label: `False alarms in ${runs * healthy.length} healthy jobs`, samples: [alarms], unit: "", target: "none" },
      ...hangs.map((name) => ({
        label: `From the hang to the job's end: ${name}`,
        samples: all.filter(({ isHang, pause }) => pause === name && isHang).map(({ seconds }) => seconds),
        unit: "s",
        target: "180 s"
      }))
    ]
  }
} satisfies Benchmark
