import { once } from "node:events"
import { createServer } from "node:net"
import { join } from "node:path"
import { fileURLToPath } from "node:url"
import { alternate, type Benchmark, timed } from "./support/benchmark.js"
import { python, regroup, start, worker } from "./support/process.js"

const boot = fileURLToPath(new URL("../python/regroup/_boot", import.meta.url))

export default {
  title: "what the probe costs a rank",
  runs: 2,
  run: async ({ runs, folder }) => {
    const socket = join(folder, "socket")
    const server = createServer((connection) => connection.on("error", () => {}).resume()).listen(socket)
    await once(server, "listening")
    const rank = { REGROUP_SOCKET: socket, REGROUP_ATTEMPT: "0", RANK: "0", WORLD_SIZE: "1" }
    const startPython = (env: Record<string, string>) => () => timed(start(python, ["-c", "pass"], { env }).succeeded)
    const starts = await alternate(15 * runs, {
      bare: startPython({}),
      probed: startPython({ ...rank, PYTHONPATH: boot, REGROUP_STACK_FILE: join(folder, "stacks") })
    }).finally(() => server.close())
    const { spins } = await alternate(runs, {
      spins: async (): Promise<{ share: number; report: number }> => {
        const output = await regroup([worker("spin.py")], { cwd: folder }).succeeded()
        return JSON.parse(output.match(/measured (.*)\n/)?.[1] ?? "")
      }
    })
    return [
      { label: "Python starts and exits", samples: starts.bare, unit: "ms" },
      { label: "with the probe", samples: starts.probed, unit: "ms", versus: "Python starts and exits" },
      {
        label: "its CPU beside pure Python, with 8 groups",
        samples: spins.map(({ share }) => share),
        unit: "% of a core",
        target: "under 1%"
      },
      { label: "one regroup.report", samples: spins.map(({ report }) => report), unit: "µs" }
    ]
  }
} satisfies Benchmark
