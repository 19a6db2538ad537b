import { mkdtempSync } from "node:fs"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { frameworksPython } from "../test/support/tools.js"
import type { Benchmark, Row } from "./support/benchmark.js"
import { kills } from "./support/kills.js"
import { type Job, type Launcher, regroup, torchrun, worker } from "./support/process.js"

const ranks = 2
const scripts = { Trainer: "trainer", Lightning: "lightning_ddp", Accelerate: "accelerate_loop", FSDP2: "fsdp2" }
const env = { PYTHON_EXEC: frameworksPython, HF_HUB_OFFLINE: "1", GLOO_SOCKET_IFNAME: "lo" }

/** It makes a worker raise an exception. */
const raises = "SIGUSR2"

/** These scripts' own saves are not atomic, so a fault comes between two. */
const betweenSaves = async (job: Job, after: number) => {
  await sleep(after)
  const seen = job.output().length
  await job.until((output) => output.includes("between saves", seen))
}

export default {
  title: `from a fault on one of ${ranks} ranks to the first step of the next attempt, resumed from a checkpoint`,
  runs: 3,
  run: async ({ runs, folder }) => {
    const rows: Array<Row> = []
    for (const [name, script] of Object.entries(scripts)) {
      const play = async (launcher: Launcher, pause: number, faults: ReadonlyArray<NodeJS.Signals>) => {
        const saves = mkdtempSync(join(folder, "saves"))
        // Without --standalone, torch 2.10's torchrun keeps one store, and its restarts often hang.
        const flags = ["--standalone", `--nproc-per-node=${ranks}`, "--max-restarts=1000"]
        const args = [...flags, worker(`frameworks/${script}.py`), saves]
        const job = launcher(args, { cwd: folder, env })
        const { times } = await kills(
          job,
          ranks,
          faults.flatMap((fault) => Array(runs).fill(fault)),
          () => betweenSaves(job, pause)
        )
        await job.end()
        return times
      }
      const [peer, killed] = [`${name}: torchrun, SIGKILL`, `${name}: Regroup, SIGKILL`]
      const cold = await play(torchrun, 2000, ["SIGKILL"])
      // An attempt that lasts under 5 seconds is followed by a pause, which is not what is measured here.
      const warm = await play(regroup, 5200, ["SIGKILL", raises])
      rows.push(
        { label: peer, samples: cold, unit: "ms" },
        { label: killed, samples: warm.slice(0, runs), unit: "ms", versus: peer, target: "at most 1/8; aim for 1/20" },
        { label: `${name}: Regroup, an exception`, samples: warm.slice(runs), unit: "ms", target: "a kill plus 1 s" }
      )
    }
    return rows
  }
} satisfies Benchmark
