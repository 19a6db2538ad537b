import { readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { templatesOf } from "../test/support/family.js"
import type { Benchmark, Row } from "./support/benchmark.js"
import { type Job, memory, python, regroup, start, torchrun, worker } from "./support/process.js"

const ranks = 4

type Stage = "script" | "imports" | "group" | "model" | "step"
type Stepped = Record<Stage | "rank" | "pid", number>

/** Waits until every rank of the nth attempt has made its first step. */
const attempt = (job: Job, n: number) =>
  job.until((output) => {
    const all = [...output.matchAll(/stepped (\{.*\})\n/g)].map((match): Stepped => JSON.parse(match[1] ?? ""))
    return all.length >= (n + 1) * ranks && all.slice(n * ranks, (n + 1) * ranks)
  })

/** Kills rank 1 after each pause. It gives the time of each kill, and when the last rank then passed each stage. */
const faults = async (job: Job, pauses: ReadonlyArray<number>) => {
  const recoveries: Array<Record<Stage | "kill", number>> = []
  let running = await attempt(job, 0)
  for (const pause of pauses) {
    await sleep(pause)
    const victim = running.find(({ rank }) => rank === 1)
    if (victim === undefined) throw new Error(`rank 1 made no step:\n${job.output()}`)
    const kill = Date.now()
    process.kill(victim.pid, "SIGKILL")
    running = await attempt(job, recoveries.length + 1)
    const last = (stage: Stage) => Math.max(...running.map((rank) => rank[stage]))
    const [script, imports, group, model] = [last("script"), last("imports"), last("group"), last("model")]
    recoveries.push({ kill, script, imports, group, model, step: last("step") })
  }
  return { recoveries, times: recoveries.map(({ kill, step }) => step - kill), pids: running.map(({ pid }) => pid) }
}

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
    const pauses = (millis: number) => Array.from({ length: runs }, () => millis)

    const peer = torchrun(args, { cwd: folder })
    const cold = await faults(peer, pauses(200))
    const coldMemory = shared(cold.pids)
    await peer.end()

    const loop = start(python, [worker("fork_loop.py"), `${ranks}`, worker("ddp.py")], { cwd: folder })
    const bare = await faults(loop, pauses(1000))
    await loop.end()

    const hasty = regroup(args, { cwd: folder })
    const early = await faults(hasty, [0])
    await hasty.end()

    // An attempt that lasts under 5 seconds is followed by a pause, which is not what is measured here.
    const runDir = join(folder, "run")
    const job = regroup([`--run-dir=${runDir}`, ...args], { cwd: folder })
    await attempt(job, 0)
    await sleep(5000)
    const templateMemory = shared(templatesOf(job.pid))
    const warm = await faults(job, pauses(5200))
    await sleep(1000)
    const warmMemory = shared([...warm.pids, ...templatesOf(job.pid)])
    await job.end()

    const [decided, ended] = [eventTimes(runDir, "AttemptDecided"), eventTimes(runDir, "AttemptEnded")]
    const moments = warm.recoveries.map(({ kill, script, imports, group, model, step }, n) => [
      ...[kill, decided[n] ?? Number.NaN, ended[n] ?? Number.NaN],
      ...[script, imports, group, model, step]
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
      { label: "Regroup", samples: warm.times, unit: "ms", versus: "torchrun", target: "at most 1/20; aim for 1/40" },
      ...breakdown,
      { label: "Regroup, killed at the job's first step", samples: early.times, unit: "ms", versus: "torchrun" },
      { label: "4 cold ranks", samples: [coldMemory], unit: "MB" },
      { label: "template beside cold ranks", samples: [templateMemory], unit: "MB", versus: "4 cold ranks" },
      { label: "4 warm ranks and template", samples: [warmMemory], unit: "MB", versus: "4 cold ranks" }
    ]
  }
} satisfies Benchmark
