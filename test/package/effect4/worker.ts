import { Console, Effect } from "effect"
import { Collective, runWorker } from "effect-regroup/v4"

runWorker(
  Effect.gen(function* () {
    const group = yield* Collective
    const sum: number = yield* group.allReduce(1)
    if (group.rank === 0) yield* Console.log(`sum ${sum}`)
  })
)
