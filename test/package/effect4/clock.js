import { Clock, Effect, Schedule } from "effect"
import { TestClock } from "effect/testing"
import { Collective, launch } from "effect-regroup/v4"

const starts = []
const worker = Effect.gen(function* () {
  const group = yield* Collective
  if (group.rank === 0) starts.push((yield* Clock.currentTimeMillis) / 60_000)
  yield* Effect.sleep("1 minute")
  for (let round = 0; round < 5; round++) yield* Effect.andThen(group.barrier, Effect.yieldNow)
  if (group.rank === 2 && group.attempt < 2) yield* Effect.never
  return yield* group.allReduce(1)
})

const test = Effect.gen(function* () {
  const options = { worldSize: 4, hangWarn: "off", collectiveTimeout: "1 hour", restart: Schedule.spaced("10 minutes") }
  const fiber = yield* Effect.forkChild(launch(worker, options))
  yield* TestClock.adjust("3 hours")
  console.log(JSON.stringify({ results: fiber.pollUnsafe()?.value, starts }))
})
Effect.runFork(Effect.provide(test, TestClock.layer()))
