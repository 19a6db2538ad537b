import * as FastCheck from "effect/FastCheck"
import * as Schema from "effect/Schema"
import { expect, it } from "vitest"
import { fromText, toText } from "../../src/layers/collective/payload.js"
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
