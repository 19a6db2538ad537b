import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import * as Schema from "effect/Schema"
import type { CollectiveError } from "../../errors/collective.js"
import { Collective } from "../../services/Collective.js"
import { DeviceStream } from "../../services/DeviceStream.js"
import { between, type Move, maxStepMillis, type Scenario } from "./scenario.js"

/** What a worker tells the simulator. */
export type Seen = { readonly attempt: number; readonly rank: number } & (
  | { readonly _tag: "Moved"; readonly how: Move["how"] }
  | { readonly _tag: "WrongValue"; readonly message: string }
)

type Sum = () => Effect.Effect<unknown, CollectiveError>

const pause = (most: number) => Effect.flatMap(between(0, most), Effect.sleep)

const untilInTime = (sum: ReturnType<Sum>, millis: number) =>
  Effect.timeout(sum, millis).pipe(Effect.retry({ while: (error) => error._tag === "TimeoutException" }))

const moves = {
  retry: (first, second, millis) => Effect.andThen(untilInTime(first(), millis), second),
  remake: (first, second, millis) => Effect.andThen(untilInTime(Effect.suspend(first), millis), second),
  skip: (first, second, millis) => Effect.andThen(Effect.raceFirst(first(), Effect.sleep(millis)), second),
  together: (first, second, millis) =>
    Effect.forEach([first, second], (sum) => Effect.zipRight(pause(millis), sum()), { concurrency: 2 }),
  inside: (first, second, millis) =>
    Effect.forEach([first, second], (sum) => Effect.andThen(pause(millis), sum), { concurrency: 2 }),
  apart: (first, second, millis) =>
    Effect.zip(first(), Effect.delay(Effect.suspend(second), millis), { concurrent: true })
} satisfies Record<Move["how"], (first: Sum, second: Sum, millis: number) => unknown>

const rankTotal = (worldSize: number) => (worldSize * (worldSize + 1)) / 2

/** A small training loop that uses every kind of wait, and checks each sum. It gives the total of its broadcasts. */
export const simulatedWorker = (scenario: Scenario, see: (seen: Seen) => void) =>
  Effect.gen(function* () {
    const group = yield* Collective
    const stream = yield* DeviceStream
    const { attempt, rank, worldSize } = group
    const pair = [rank, rank ^ 1].filter((member) => member < worldSize)
    const neighbours = yield* group.subgroup("pair", pair)

    const sumOf = (scale: number) => () =>
      Effect.map(group.allReduce(new Float64Array(scenario.elements).fill(scale * (rank + 1))), (sums) => {
        const right = scale * rankTotal(worldSize)
        const wrong = sums.find((sum) => sum !== right)
        if (wrong !== undefined) see({ _tag: "WrongValue", attempt, rank, message: `got ${wrong} for ${right}` })
      })

    let total = 0
    for (let step = 1; step <= scenario.steps; step++) {
      yield* Effect.sleep(yield* Random.nextIntBetween(0, maxStepMillis))
      yield* stream.synchronize
      yield* neighbours.barrier
      const scale = yield* group.broadcast(Schema.Number, step + rank)
      total += scale
      const [first, second] = [sumOf(scale), sumOf(100 * scale)]
      const move = scenario.moves.find((move) => move.attempt === attempt && move.step === step)
      // The ranks drift apart, so that a timeout can strike.
      if (move !== undefined) yield* pause(maxStepMillis)
      if (move === undefined || (move.rank !== "every" && move.rank !== rank)) yield* Effect.andThen(first(), second)
      else {
        see({ _tag: "Moved", attempt, rank, how: move.how })
        const made: Effect.Effect<unknown, { readonly _tag: string }> = moves[move.how](first, second, move.millis)
        const isSwallowed = ({ _tag }: { readonly _tag: string }) => move.swallows && _tag === "CollectiveUsageError"
        yield* made.pipe(
          Effect.catchIf(isSwallowed, second),
          Effect.catchIf(isSwallowed, () => Effect.void)
        )
      }
    }
    return total
  })

/** What every rank of an undisturbed job ends with. */
export const expectedResult = ({ steps }: Scenario): number => (steps * (steps + 1)) / 2
