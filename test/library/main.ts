/** The worker process of conformance.test.ts: a scenario of the suite, or one that makes sense in a process alone. */
import * as Context from "effect/Context"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { Collective, runWorker } from "effect-regroup"
import { Conformance } from "effect-regroup/testing"
import { arraysWorker } from "./arrays.js"

/** Rank 1 does `odd` in the first attempt, while the others wait for it. */
const rankOne = (odd: Effect.Effect<unknown>) =>
  Effect.gen(function* () {
    const { attempt, barrier, rank } = yield* Collective
    yield* barrier
    if (rank === 1 && attempt === 0) yield* odd
    yield* barrier
    return { attempt, pid: process.pid, variable: process.env.REGROUP_ATTEMPT }
  })

function loadShard(): never {
  throw new RangeError("no such shard")
}

class Shard extends Context.Tag("Shard")<Shard, string>() {}
const workerLayer = Layer.effectContext(
  Effect.map(Collective, (group) =>
    Context.make(Shard, `shard ${group.rank}`).pipe(
      Context.add(Collective, { ...group, allReduce: (value) => group.allReduce(10 * value) })
    )
  )
)
const layered = Effect.gen(function* () {
  return `${yield* Shard}: ${yield* (yield* Collective).allReduce(1)}`
})

const scenario = process.argv[2]
if (scenario === "throwsInTimer") runWorker(rankOne(Effect.async(() => void setTimeout(loadShard))))
else if (scenario === "killedOnce") runWorker(rankOne(Effect.sync(() => process.kill(process.pid, "SIGKILL"))))
else if (scenario === "arrays") runWorker(arraysWorker)
else if (scenario === "layered") runWorker(layered, { workerLayer })
else runWorker(Conformance.worker(scenario), Conformance.schemas)
