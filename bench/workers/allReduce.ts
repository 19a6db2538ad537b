// Gives the milliseconds of an all-reduce of float32, for each size in bytes that it is given. See all_reduce.py.
import * as Effect from "effect/Effect"
import { Collective, runWorker } from "effect-regroup"
import { median } from "../support/benchmark.js"

const inPlace = process.argv[2] === "in-place"
const [rounds = 1, ...sizes] = process.argv.slice(3).map(Number)

const measure = Effect.fnUntraced(function* (size: number) {
  const group = yield* Collective
  const values = new Float32Array(size / 4)
  const times: Array<number> = []
  for (let round = 0; round < 2 * rounds; round++) {
    values.fill(group.rank + 0.5)
    yield* group.barrier
    const began = performance.now()
    const sums = yield* group.allReduce(values, "sum", { inPlace })
    yield* group.barrier
    times.push(performance.now() - began)
    if (sums.at(-1) !== group.worldSize ** 2 / 2) return yield* Effect.dieMessage("the sum is wrong")
  }
  return median(times.slice(rounds))
})

runWorker(Effect.forEach(sizes, measure))
