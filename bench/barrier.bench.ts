import { execFile } from "node:child_process"
import { once } from "node:events"
import { createServer, type Socket } from "node:net"
import { join } from "node:path"
import { fileURLToPath } from "node:url"
import { promisify } from "node:util"
import { Effect, Schema } from "effect"
import { launch } from "effect-regroup"
import { alternate, type Benchmark, median } from "./support/benchmark.js"

const ranks = 4
const rounds = "5000"
const worker = (name: string) => fileURLToPath(new URL(`workers/${name}`, import.meta.url))

/** A hub that answers all once it has read a line from each. It checks nothing and keeps no deadline. */
const bare = async (path: string) => {
  const sockets: Array<Socket> = []
  let arrived = 0
  const hub = createServer((socket) => {
    sockets.push(socket)
    socket.setEncoding("utf8").on("data", (line: string) => {
      const { group, round } = JSON.parse(line)
      if (++arrived % ranks > 0) return
      const release = `${JSON.stringify({ attempt: 0, _tag: "Release", group, round, payloads: [] })}\n`
      for (const member of sockets) member.write(release)
    })
  })
  await once(hub.listen(path), "listening")
  const run = () => promisify(execFile)(process.execPath, ["--import", "tsx", worker("bareBarrier.ts"), path, rounds])
  const outputs = await Promise.all(Array.from({ length: ranks }, run)).finally(() => hub.close())
  return median(outputs.map(({ stdout }) => Number(stdout)))
}

const regroup = launch({ module: worker("barrier.ts"), args: [rounds] }, { worldSize: ranks, success: Schema.Number })

export default {
  title: "one barrier between 4 processes",
  runs: 3,
  run: async ({ runs, folder }) => {
    const times = await alternate(runs, {
      bare: () => bare(join(folder, "hub")),
      regroup: () => Effect.runPromise(Effect.map(regroup, median))
    })
    return [
      { label: "bare sockets", samples: times.bare, unit: "µs" },
      { label: "Regroup", samples: times.regroup, unit: "µs", versus: "bare sockets", target: "at most 3x" }
    ]
  }
} satisfies Benchmark
