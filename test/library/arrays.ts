/** A worker that moves arrays of many chunks in every way. It gives the names of those that came out wrong. */
import { isDeepStrictEqual } from "node:util"
import * as Effect from "effect/Effect"
import * as Schema from "effect/Schema"
import { Collective } from "effect-regroup"

const floats = (length: number, at: (index: number) => number) => {
  const array = new Float32Array(length)
  for (let index = 0; index < length; index++) array[index] = at(index)
  return array
}

/** Arrays of odd sizes, so that chunks begin and end inside them. */
const model = (rank: number) => ({
  name: `of rank ${rank}`,
  weights: floats(300_001 * rank, (index) => index + rank),
  layers: [new Uint8Array(0), Buffer.alloc(70_001, `${rank}ab`), new BigInt64Array(5).fill(BigInt(rank))],
  view: new Int16Array(400_000).fill(rank).subarray(3)
})

export const arraysWorker = Effect.gen(function* () {
  const group = yield* Collective
  const { rank, worldSize } = group
  const ranks = Array.from({ length: worldSize }, (_, rank) => rank)
  const sum = (length: number, scale: number, inPlace = false) => {
    const values = floats(length + 1, (index) => ((index - 1) % 1009) * scale + rank).subarray(1)
    return Effect.map(group.allReduce(values, "sum", { inPlace }), (sums) => [
      [sums, sums === values],
      [floats(length, (index) => worldSize * (index % 1009) * scale + (worldSize * (worldSize - 1)) / 2), inPlace]
    ])
  }
  const [first, second] = yield* Effect.all([sum(2_000_003, 1), sum(2_000_003, 3)], { concurrency: 2 })
  const pairs = {
    first,
    second,
    uncopied: yield* sum(4_500_000, 2),
    inPlace: yield* sum(1_500_001, 2, true),
    smallInPlace: yield* sum(5, 2, true),
    broadcast: [yield* group.broadcast(Schema.Unknown, model(rank), { root: 2 }), model(2)],
    allGather: [yield* group.allGather(Schema.Unknown, model(rank)), ranks.map(model)],
    mixed: [yield* group.allGather(Schema.Unknown, rank ? rank : model(1)), ranks.map((rank) => rank || model(1))]
  }
  return Object.entries(pairs).flatMap(([name, [got, right]]) => (isDeepStrictEqual(got, right) ? [] : [name]))
})
