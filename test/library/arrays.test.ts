import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber, FastCheck as fc, Schema } from "effect"
import { Collective, launch, maxArrayBytes } from "effect-regroup"
import { ElementType, ReduceOp } from "../../src/services/protocol/collective.js"
import { arrayTypes, bytesOf, reduce } from "../../src/services/protocol/reduce.js"
import { root, start } from "../support/job.js"
import { arraysWorker } from "./arrays.js"

describe("large arrays", () => {
  it.live("arrive intact between fibers", () =>
    Effect.map(launch(arraysWorker, { worldSize: 3 }), (faults) => expect(faults).toEqual([[], [], []]))
  )

  it.live("arrive intact between processes", () =>
    Effect.map(launch({ module: new URL("main.ts", import.meta.url), args: ["arrays"] }, { worldSize: 3 }), (faults) =>
      expect(faults).toEqual([[], [], []])
    )
  )

  it.effect("are sent as they were when the call began, and are never changed", () =>
    Effect.gen(function* () {
      const worker = Effect.gen(function* () {
        const group = yield* Collective
        const values = new Float32Array(600_000).fill(1)
        const summing = yield* Effect.fork(group.allReduce(values))
        yield* Effect.yieldNow()
        values.fill(5)
        return [new Set(yield* Fiber.join(summing)), new Set(values)]
      })
      expect(yield* launch(worker, { worldSize: 2 })).toEqual(Array(2).fill([new Set([2]), new Set([5])]))
    })
  )

  // The memory is never touched, so it costs nothing.
  const tooLarge = () => new Uint8Array(maxArrayBytes + 1)
  it.effect.each([
    ["allReduce", (g: Collective["Type"]) => g.allReduce(tooLarge())],
    ["broadcast", (g: Collective["Type"]) => g.broadcast(Schema.Uint8ArrayFromSelf, tooLarge())],
    ["allGather", (g: Collective["Type"]) => g.allGather(Schema.Uint8ArrayFromSelf, tooLarge())]
  ] as const)("end the job without a restart when they are past the limit: %s", ([operation, call]) =>
    Effect.gen(function* () {
      const attempts = new Set<number>()
      const worker = Effect.flatMap(Collective, (g) => {
        attempts.add(g.attempt)
        return Effect.asVoid<unknown, unknown, never>(call(g))
      })
      const error = yield* Effect.flip(launch(worker, { worldSize: 2, restart: 3 }))
      expect(error).toMatchObject({ _tag: "CollectiveUsageError", operation, limit: 2 ** 30 })
      expect(attempts).toEqual(new Set([0]))
    })
  )
})

it("floats are summed with vector instructions, and without them where addresses are limited", async () => {
  const script = `
    const { floatSum } = await import("${root}/dist/services/protocol/floatSum.js")
    const { reduce } = await import("${root}/dist/services/protocol/reduce.js")
    const part = new Float32Array(5000).fill(1.5)
    reduce("sum", "f32", Array(3).fill(new Uint8Array(part.buffer)), new Uint8Array(part.buffer))
    console.log(floatSum() !== undefined, ...new Set(part))`
  const under = (limit: string) =>
    start("sh", ["-c", `ulimit -v ${limit}; exec "$0" --input-type=module -e "$1"`, process.execPath, script]).finished
  expect((await under("unlimited")).stdout).toBe("true 4.5\n")
  expect((await under("4000000")).stdout).toBe("false 4.5\n")
})

it("every reduction is that of doubles in rank order", () => {
  const add = (a: number, b: number) => a + b
  const folds = { sum: add, mean: add, product: (a: number, b: number) => a * b, min: Math.min, max: Math.max }
  const patterns = fc.array(fc.array(fc.oneof(fc.float(), fc.integer(), fc.constant(-0)), { minLength: 1 }), {
    minLength: 1,
    maxLength: 6
  })
  const types = fc.oneof(fc.constant("f32" as const), fc.constantFrom(...ElementType.literals))
  const lengths = fc.oneof(fc.nat(9), fc.integer({ min: 4000, max: 9000 }))
  const property = fc.property(
    fc.constantFrom(...ReduceOp.literals),
    types,
    lengths,
    patterns,
    (op, type, length, ranks) => {
      const make = (at: (index: number) => number) =>
        new arrayTypes[type](Array.from({ length }, (_, index) => at(index)))
      const parts = ranks.map((pattern) => make((index) => pattern[index % pattern.length] ?? 0))
      const total = (index: number) => parts.map((part) => part[index] ?? 0).reduce((a, b) => folds[op](a, b))
      const right = make((index) => total(index) / (op === "mean" ? parts.length : 1))
      const [first = right] = parts
      reduce(op, type, parts.map(bytesOf), bytesOf(first))
      return first.every((value, index) => Object.is(value, right[index]))
    }
  )
  expect(fc.check(property, { seed: 5, numRuns: 300 }).counterexample).toBeNull()
})
