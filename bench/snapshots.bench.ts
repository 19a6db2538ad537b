import { existsSync, mkdirSync, readFileSync, rmSync } from "node:fs"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { alternate, type Benchmark, median } from "./support/benchmark.js"
import { type Launcher, memory, regroup, torchrun, worker } from "./support/process.js"

const stepMillis = 200
const killEvery = 20_000
const warmUpSteps = 10

const mean = (values: ReadonlyArray<number>) => values.reduce((sum, value) => sum + value, 0) / values.length

export default {
  title: "2 ranks with 256 MB each and steps of 0.2 s, with a kill every 20 s",
  runs: 6,
  run: async ({ runs, folder }) => {
    let jobs = 0
    const train = (launcher: Launcher, ...args: ReadonlyArray<string>) => {
      const cwd = join(folder, `${jobs++}`)
      mkdirSync(cwd)
      const job = launcher(["--nproc-per-node=2", "--max-restarts=1000", worker("large_state.py"), ...args], { cwd })
      const file = join(cwd, "steps")
      const steps = () =>
        (existsSync(file) ? readFileSync(file, "utf8").split("\n").slice(0, -1) : [])
          .map((line) => line.split(" ").map(Number))
          .flatMap(([rank, pid = 0, step = 0, at = 0]) => (rank === 1 ? [{ pid, step, at }] : []))
      const reach = (step: number) => job.until(() => steps().find((each) => each.step >= step))
      const end = async () => {
        await job.end()
        rmSync(cwd, { recursive: true })
      }
      return { job, steps, reach, end }
    }

    /** The mean over `count` steps, once the first copies into new memory and Regroup's template are done. */
    const stepTime = async (launcher: Launcher, count: number, ...args: ReadonlyArray<string>) => {
      const { end, job, reach } = train(launcher, ...args)
      const skipped = launcher === regroup ? 4 * warmUpSteps : warmUpSteps
      const [first, last] = [await reach(skipped), await reach(skipped + count)]
      await end()
      return { millis: (last.at - first.at) / count, output: job.output() }
    }

    const busy = (await stepTime(torchrun, 20, "plain", "--pause=0")).millis
    const pause = `--pause=${Math.max(0, stepMillis - busy) / 1000}`
    const calm = await alternate(2, {
      plain: async () => (await stepTime(torchrun, 60, "plain", pause)).millis,
      snapshots: async () => (await stepTime(regroup, 60, "snapshots", pause)).millis
    })
    const bare = mean(calm.plain)

    const { output } = await stepTime(torchrun, 12, "saves", pause, "--save-every=4")
    const saveMillis = 1000 * median([...output.matchAll(/saved in (\S+)/g)].map((match) => Number(match[1])))
    // Young's interval, at which saving and redoing waste the least between them.
    const saveEvery = Math.round(Math.sqrt(2 * saveMillis * killEvery) / bare)

    const withKills = async (launcher: Launcher, ...args: ReadonlyArray<string>) => {
      const { end, reach, steps } = train(launcher, ...args)
      const first = await reach(4 * warmUpSteps)
      for (let kill = 0; kill < runs; kill++) {
        // The moments are spread over one interval between saves.
        await sleep(first.at + kill * killEvery + ((kill + 0.5) / runs) * saveEvery * bare - Date.now())
        const pid = steps().at(-1)?.pid
        if (pid !== undefined) process.kill(pid, "SIGKILL")
      }
      await sleep(first.at + runs * killEvery - Date.now())
      const all = steps()
      await end()
      const last = all.at(-1) ?? first
      const lost = all.flatMap(({ pid, step }, n) => {
        const before = all[n - 1]
        return before !== undefined && before.pid !== pid ? [Math.max(0, before.step + 1 - step)] : []
      })
      return { wasted: 100 * (1 - ((last.step - first.step) * bare) / (last.at - first.at)), lost }
    }
    const peer = await withKills(torchrun, "saves", pause, `--save-every=${saveEvery}`)
    const own = await withKills(regroup, "snapshots", pause)

    const copies = async (megabytes: number) => {
      const job = regroup(["--snapshot-overhead=100%", "--persist-every=1s", worker("copies.py"), `${megabytes}`], {
        cwd: folder
      })
      // The buffers of a save come and go with the garbage collector, so one reading says little.
      const resident: Array<number> = []
      for (let step = 5; step <= 12; step++) {
        await job.until((text) => text.includes(`step ${step} `))
        resident.push(memory(job.pid))
      }
      const held = [...job.output().matchAll(/held (\S+)/g)].map((match) => Number(match[1])).slice(5)
      await job.end()
      return { resident, held: held.filter((millis) => millis > 5) }
    }
    const [small, large] = [await copies(100), await copies(1000)]

    const saves = `torchrun, saving every ${saveEvery} steps`
    return [
      { label: `time wasted: ${saves}`, samples: [peer.wasted], unit: "%" },
      {
        label: "time wasted: Regroup",
        samples: [own.wasted],
        unit: "%",
        versus: `time wasted: ${saves}`,
        target: "at most half, and 12%; aim for 5%"
      },
      { label: "steps lost for a kill: torchrun", samples: peer.lost, unit: "steps" },
      { label: "steps lost for a kill: Regroup", samples: own.lost, unit: "steps", target: "at most 2; aim for 1" },
      { label: "a save with torch.save", samples: [saveMillis], unit: "ms" },
      { label: "a step with no saves", samples: calm.plain, unit: "ms" },
      {
        label: "a step with snapshots",
        samples: calm.snapshots,
        unit: "ms",
        versus: "a step with no saves",
        target: "at most 1.03x; aim for 1.01x"
      },
      { label: "a copy of 100 MB", samples: small.held, unit: "ms" },
      {
        label: "a copy of 1,000 MB",
        samples: large.held,
        unit: "ms",
        versus: "a copy of 100 MB",
        target: "at most 12x"
      },
      { label: "the supervisor with 100 MB", samples: small.resident, unit: "MB" },
      {
        label: "the supervisor with 1,000 MB",
        samples: large.resident,
        unit: "MB",
        versus: "the supervisor with 100 MB",
        target: "flat"
      }
    ]
  }
} satisfies Benchmark
