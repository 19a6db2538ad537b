import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import * as Schema from "effect/Schema"
import { Collective } from "../../services/Collective.js"
import { DeviceStream } from "../../services/DeviceStream.js"
import { maxStepMillis, type Scenario } from "./scenario.js"

/** A small training loop that uses every kind of wait. Its result depends on every step of every rank. */
export const simulatedWorker = ({ steps }: Scenario) =>
  Effect.gen(function* () {
    const group = yield* Collective
    const stream = yield* DeviceStream
    const pair = [group.rank, group.rank ^ 1].filter((rank) => rank < group.worldSize)
    const neighbours = yield* group.subgroup("pair", pair)
    let total = 0
    for (let step = 1; step <= steps; step++) {
      yield* Effect.sleep(yield* Random.nextIntBetween(0, maxStepMillis))
      yield* stream.synchronize
      yield* neighbours.barrier
      const scale = yield* group.broadcast(Schema.Number, step + group.rank)
      total += yield* group.allReduce(scale * (group.rank + 1))
    }
    return total
  })

/** What every rank of an undisturbed job ends with. */
export const expectedResult = ({ steps, worldSize }: Scenario): number =>
  ((steps * (steps + 1)) / 2) * ((worldSize * (worldSize + 1)) / 2)
