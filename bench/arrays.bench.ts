import { Effect, Schema } from "effect"
import { launch } from "effect-regroup"
import { alternate, type Benchmark, type Row } from "./support/benchmark.js"
import { withLongestHold } from "./support/eventLoop.js"
import { torchrun, worker } from "./support/process.js"

const megabytes = [10, 100]
const args = ["10", ...megabytes.map((size) => `${size * 1e6}`)]
const Medians = Schema.Array(Schema.Number)

const gloo = async (ranks: number, cwd: string) => {
  const flags = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", `${ranks}`]
  const job = torchrun([...flags, worker("all_reduce.py"), ...args], { cwd, env: { GLOO_SOCKET_IFNAME: "lo" } })
  const medians = Schema.decodeUnknownSync(Schema.parseJson(Medians))(
    (await job.succeeded()).match(/medians (.*)/)?.[1]
  )
  return { result: medians, held: Number.NaN }
}

const regroup = (ranks: number, result: "in-place" | "new") => {
  const job = launch(
    { module: worker("allReduce.ts"), args: [result, ...args] },
    { worldSize: ranks, success: Medians }
  )
  return withLongestHold(() => Effect.runPromise(Effect.map(job, ([first = []]) => first)))
}

export default {
  title: "an all-reduce of float32 between processes. gloo's is in place",
  runs: 3,
  run: async ({ runs, folder }) => {
    const rows: Array<Row> = []
    for (const ranks of [2, 4]) {
      const times = await alternate(runs, {
        gloo: () => gloo(ranks, folder),
        "in place": () => regroup(ranks, "in-place"),
        "a new array": () => regroup(ranks, "new")
      })
      for (const [index, size] of megabytes.entries()) {
        const row = (name: keyof typeof times) => ({
          label: `${name}, ${size} MB, ${ranks} ranks`,
          samples: times[name].map(({ result }) => result[index] ?? Number.NaN),
          unit: "ms"
        })
        const versus = row("gloo").label
        rows.push(row("gloo"), { ...row("in place"), versus, target: "at most 3x" }, { ...row("a new array"), versus })
      }
      const samples = [...times["in place"], ...times["a new array"]].map(({ held }) => held)
      rows.push({ label: `event loop held, ${ranks} ranks`, samples, unit: "ms", target: "at most 50 ms" })
    }
    return rows
  }
} satisfies Benchmark
