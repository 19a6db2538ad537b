import { expect, it } from "@effect/vitest"
import { Arbitrary, Duration, FastCheck, Schema } from "effect"
import { JobError } from "effect-regroup"
import { formatRanges } from "../../src/errors/format.js"

const codec = Schema.parseJson(JobError)

it.each(JobError.members.map((member) => [member._tag, member] as const))(
  "%s survives a trip through JSON",
  (_, member) => {
    const errors = FastCheck.sample(Arbitrary.make<JobError, unknown, never>(member), { seed: 1, numRuns: 50 })
      // A deadline that is off never runs out.
      .filter((error) => Object.values(error).every((field) => !Duration.isDuration(field) || Duration.isFinite(field)))
    expect(errors.length).toBeGreaterThan(0)
    for (const error of errors) {
      const again = Schema.decodeSync(codec)(Schema.encodeSync(codec)(error))
      expect(again).toBeInstanceOf(member)
      expect([again.message, again.ranks]).toEqual([error.message, error.ranks])
    }
  }
)

it("folds ranks into ranges", () => {
  expect(formatRanges([3, 0, 1, 10, 9, 3, 11])).toBe("0-1, 3, 9-11")
})
