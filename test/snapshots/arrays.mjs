import { Effect, Schema } from "effect"
import { Collective, runWorker, Snapshots } from "../../dist/index.js"

const worker = Effect.gen(function* () {
  const { attempt, barrier, rank } = yield* Collective
  const options = { schema: Schema.instanceOf(Float32Array), initial: new Float32Array(600_000).fill(rank) }
  let from
  const last = yield* (yield* Snapshots).steps(Number(process.argv[2]), options, (values, step) => {
    from ??= step
    const next = values.map((value) => value + 1)
    return Effect.as(barrier, next).pipe(
      Effect.delay(attempt === 0 ? 400 : 0),
      Effect.tap(() => (attempt === 0 && step === 4 ? Effect.fail("a crash") : Effect.void))
    )
  })
  return { from, values: [...new Set(last)] }
})

runWorker(worker)
