import { Effect, Schema } from "effect"
import { Collective, launch } from "effect-regroup"
import { alternate, type Benchmark, timed } from "./support/benchmark.js"

const worker = Effect.gen(function* () {
  const group = yield* Collective
  yield* group.broadcast(Schema.Number, 42)
  for (let step = 0; step < 10; step++) {
    yield* group.allReduce(group.rank)
    yield* group.barrier
  }
})

const job = (worldSize: number) => () => timed(() => Effect.runPromise(launch(worker, { worldSize })))

export default {
  title: "launch fiber ranks, run 21 collectives, and finish",
  runs: 5,
  run: async ({ runs }) => {
    // Without this, the smaller job would pay for the JIT, and flatter the ratio.
    await job(1000)()
    const times = await alternate(runs, { 100: job(100), 1000: job(1000) })
    return [
      { label: "100 ranks", samples: times[100], unit: "ms" },
      { label: "1,000 ranks", samples: times[1000], unit: "ms", versus: "100 ranks", target: "at most 15x" }
    ]
  }
} satisfies Benchmark
