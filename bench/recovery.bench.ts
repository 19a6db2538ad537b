import { readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { templatesOf } from "../test/support/descendants.js"
import type { Benchmark, Row } from "./support/benchmark.js"
import { firstSteps, kills } from "./support/kills.js"
import { type Job, memory, python, regroup, start, torchrun, worker } from "./support/process.js"

const ranks = 4

const stages = ["script", "imports", "group", "model", "step"] as const

const faults = (job: Job, runs: number, pause: number) =>
  kills<(typeof stages)[number]>(job, ranks, Array(runs).fill("SIGKILL"), () => sleep(pause))

const eventTimes = (runDir: string, tag: string): Array<number> =>
  readdirSync(join(runDir, "events"))
    .filter((file) => file.endsWith(".jsonl"))
    .flatMap((file) => readFileSync(join(runDir, "events", file), "utf8").split("\n"))
    .filter((line) => line.includes(`"${tag}"`))
    .map((line) => JSON.parse(line).at)

const shared = (pids: ReadonlyArray<number>) => pids.reduce((sum, pid) => sum + memory(pid, "Pss"), 0)

export default {
  title: "from SIGKILL on one of 4 DDP ranks to the first step of the next attempt",
  runs: 5,
  run: async ({ runs, folder }) => {
    const args = [`--nproc-per-node=${ranks}`, "--max-restarts=1000", worker("ddp.py")]

    const peer = torchrun(args, { cwd: folder })
    const cold = await faults(peer, runs, 200)
    const coldMemory = shared(cold.pids)
    await peer.end()

    const loop = start(python, [worker("fork_loop.py"), `${ranks}`, worker("ddp.py")], { cwd: folder })
    const bare = await faults(loop, runs, 1000)
    await loop.end()

    const hasty = regroup(args, { cwd: folder })
    const early = await faults(hasty, 1, 0)
    await hasty.end()

    // An attempt that lasts under 5 seconds is followed by a pause, which is not what is measured here.
    const runDir = join(folder, "run")
    const job = regroup([`--run-dir=${runDir}`, ...args], { cwd: folder })
    await firstSteps(job, ranks, 0)
    await sleep(5000)
    const templateMemory = shared(templatesOf(job.pid))
    const warm = await faults(job, runs, 5200)
    await sleep(1000)
    const warmMemory = shared([...warm.pids, ...templatesOf(job.pid)])
    await job.end()

    const [decided, ended] = [eventTimes(runDir, "AttemptDecided"), eventTimes(runDir, "AttemptEnded")]
    const moments = warm.recoveries.map(({ kill, ranks }, n) => [
      ...[kill, decided[n] ?? Number.NaN, ended[n] ?? Number.NaN],
      ...stages.map((stage) => Math.max(...ranks.map((rank) => rank[stage])))
    ])
    const phases = [
      "verdict",
      "teardown",
      "start of ranks",
      "imports",
      "init_process_group",
      "DDP set-up",
      "first step"
    ]
    const breakdown = phases.map(
      (phase, n): Row => ({
        label: `  of which ${phase}`,
        samples: moments.map((at) => (at[n + 1] ?? Number.NaN) - (at[n] ?? Number.NaN)),
        unit: "ms"
      })
    )
    return [
      { label: "torchrun", samples: cold.times, unit: "ms" },
      { label: "bare fork loop", samples: bare.times, unit: "ms", versus: "torchrun" },
      { label: "Regroup", samples: warm.times, unit: "ms", versus: "torchrun", target: "at most 1/32; aim for 1/60" },
      ...breakdown,
      { label: "Regroup, killed at the job's first step", samples: early.times, unit: "ms", versus: "torchrun" },
      { label: "4 cold ranks", samples: [coldMemory], unit: "MB" },
      { label: "template beside cold ranks", samples: [templateMemory], unit: "MB", versus: "4 cold ranks" },
      { label: "4 warm ranks and template", samples: [warmMemory], unit: "MB", versus: "4 cold ranks" }
    ]
  }
} satisfies Benchmark
