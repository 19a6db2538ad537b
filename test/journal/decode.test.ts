import { Either, FastCheck as fc, Schema } from "effect"
import { expect, it } from "vitest"
import { decodeEvent } from "../../src/layers/journal/decode.js"
import { JobEvent, ProgressRow } from "../../src/services/Journal.js"

const odd = fc.constantFrom(undefined, null, -1, 0.5, 7, 1e300, "NaN", "running", true, [], [1], {}, { a: "NaN" })

/** A good value, with one of these fields replaced. */
const spoiled = (good: object, fields: object) =>
  fc.tuple(fc.constantFrom(...Object.keys(fields)), odd).map(([key, value]) => ({ ...good, [key]: value }))

const fieldsWith = (key: string) => JobEvent.members.find(({ fields }) => key in fields)?.fields ?? {}

it("reads reports and snapshots as their Schema does", () => {
  const report = { _tag: "Reported", attempt: 0, rank: 1, step: 2, metrics: { loss: 0.5 } }
  const row = { first: 0, last: 1, state: "waiting" }
  const progress = { _tag: "Progress", attempt: 0, ranks: [row] }
  const events = fc.oneof(
    spoiled(report, fieldsWith("metrics")),
    odd.map((loss) => ({ ...report, metrics: { loss } })),
    spoiled(progress, fieldsWith("ranks")),
    spoiled(row, ProgressRow.fields).map((one) => ({ ...progress, ranks: [row, one] }))
  )
  const decode = Schema.decodeUnknownEither(JobEvent)
  fc.assert(
    fc.property(events, (event) => {
      const json = JSON.parse(JSON.stringify(event))
      const refusal = typeof json._tag === "string" && json._tag !== "Reported" && json._tag !== "Progress"
      expect(decodeEvent(json)).toEqual(Either.getOrElse(decode(json), () => (refusal ? "unknown" : "damaged")))
    }),
    { seed: 9, numRuns: 2000 }
  )
})
