import * as Cause from "effect/Cause"
import * as Either from "effect/Either"
import * as FastCheck from "effect/FastCheck"
import * as Schema from "effect/Schema"
import { expect, it } from "vitest"
import { frameParser } from "../../src/layers/platform/frames.js"
import { fromWorker } from "../../src/layers/worker/codec.js"
import { toJobError } from "../../src/layers/worker/failure.js"
import { fromText, toText } from "../../src/layers/worker/payload.js"
import { decodeFailure, encodingFailures } from "../../src/programs/launch/outcomes.js"
import { isPlainJoin, isPlainRelease, Join, Release } from "../../src/services/protocol/collective.js"

const seeded = { seed: 1, numRuns: 1000 }

it("a payload comes back as it went, whether or not JSON could hold it", () => {
  const values = FastCheck.anything({ withBigInt: true, withDate: true, withMap: true, withTypedArray: true })
  FastCheck.assert(
    FastCheck.property(values, (value) => void expect(fromText(toText(value))).toEqual(value)),
    seeded
  )
})

it.each([
  [Join, isPlainJoin, { _tag: "Join", group: "g", round: 1, operation: { _tag: "barrier" }, payload: "x" }],
  [Join, isPlainJoin, { _tag: "Join", group: "g", round: 1, operation: { _tag: "broadcast", root: 0 } }],
  [Release, isPlainRelease, { _tag: "Release", group: "g", round: 1, payloads: ["x"] }]
])("the quick guards agree with the schemas on damaged frames %#", (schema, guard, frame) => {
  expect(guard(frame)).toBe(true)
  const junk = FastCheck.oneof(FastCheck.jsonValue(), FastCheck.constantFrom(undefined, { _tag: "broadcast" }, 1.5))
  FastCheck.assert(
    FastCheck.property(FastCheck.constantFrom(...Object.keys(frame)), junk, (field, value) => {
      const damaged = { ...frame, [field]: value }
      return guard(damaged) === Schema.is(schema)(damaged)
    }),
    seeded
  )
})

/** What `launch` makes of a worker process's failure. */
const acrossTheWire = (value: unknown, schema?: Schema.Schema.AnyNoContext) => {
  let arrived: unknown
  const parse = frameParser((frame) => {
    arrived = decodeFailure(Either.getOrThrow(fromWorker.decode(frame)).message.error, schema)
  })
  const line = { send: (message) => parse(Buffer.from(fromWorker.encode(message, 0))) }
  const error = toJobError({ rank: 0, attempt: 0, host: "here" }, Cause.fail(value))
  encodingFailures(line, schema).send({ _tag: "Fail", error, retry: true })
  return arrived
}

it("a typed failure keeps a loss of NaN", () => {
  class Diverged extends Schema.TaggedError<Diverged>()("Diverged", { loss: Schema.Number }) {}
  const failure = acrossTheWire(new Diverged({ loss: Number.NaN }), Diverged)
  expect(failure).toMatchObject({ expected: true, error: { _tag: "Diverged", loss: Number.NaN } })
})

it("a failure keeps its traceback when its value cannot be sent", () => {
  const tree = Array.from({ length: 200 }).reduce((child) => ({ child }), {})
  const failure = acrossTheWire(Object.assign(new Error("bad tree"), { tree }))
  expect(failure).toMatchObject({ expected: false, traceback: expect.stringContaining("bad tree") })
})
