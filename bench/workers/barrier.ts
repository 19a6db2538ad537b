// Gives the microseconds that one barrier takes, once the JIT has warmed up.
import * as Effect from "effect/Effect"
import { Collective, runWorker } from "effect-regroup"

const rounds = Number(process.argv[2])

runWorker(
  Effect.gen(function* () {
    const { barrier } = yield* Collective
    for (let round = 0; round < rounds; round++) yield* barrier
    const began = performance.now()
    for (let round = 0; round < rounds; round++) yield* barrier
    return (1000 * (performance.now() - began)) / rounds
  })
)
