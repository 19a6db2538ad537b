import { expect, it } from "@effect/vitest"
import * as Effect from "effect/Effect"
import * as Fiber from "effect/Fiber"
import * as Option from "effect/Option"
import * as TestClock from "effect/TestClock"
import { describeSurvivors, type JobProcesses, tearDown } from "../../src/layers/worker-group/cleanup/teardown.js"

it.effect("teardown waits out the grace and ten seconds more, then names a process that will not die", () =>
  Effect.gen(function* () {
    // Above the kernel's highest pid, so that the signals reach nothing.
    const pid = 2 ** 22 + 1
    const stuck = { pid, name: "python", state: "D", parent: 1, group: pid, session: pid, startedAt: 0, ignored: 0 }
    const processes: JobProcesses = {
      sharedMemory: { claim: () => {}, free: () => {}, holdsTensors: () => false },
      census: () => () => [{ ...stuck, caught: 0 }]
    }
    const plan = { signal: "SIGTERM", graceOver: Effect.sleep("3 seconds"), ranks: [], leaving: [] } as const
    const teardown = yield* Effect.fork(tearDown(processes, plan))
    yield* TestClock.adjust("12 seconds")
    expect(Option.isNone(yield* Fiber.poll(teardown))).toBe(true)
    yield* TestClock.adjust("1 second")
    expect(describeSurvivors(yield* Fiber.join(teardown))).toContain(`${pid} (python, state D)`)
  })
)
