import { existsSync, mkdirSync, readdirSync, renameSync, symlinkSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Effect, FastCheck } from "effect"
import type { Writer } from "../../src/layers/checkpoint-store/writer.js"
import { workspace } from "../support/job.js"
import { filled, inMemory, latest, onDisk, open, save, steps } from "./support.js"

const warnTo = (warnings: Array<string>) => ({
  onTrouble: (message: string) => Effect.sync(() => void warnings.push(message))
})

describe("retention", () => {
  const score = FastCheck.constantFrom(Number.NaN, undefined, Infinity, -Infinity, -1, 0, 1, 2, 3)

  it.effect.prop(
    "keeps the best, the latest and the last good one, with missing scores last, across reloads",
    {
      saves: FastCheck.array(FastCheck.record({ score, reload: FastCheck.boolean() }), { minLength: 1, maxLength: 12 }),
      keep: FastCheck.integer({ min: 1, max: 4 }),
      order: FastCheck.constantFrom("max" as const, "min" as const)
    },
    ({ keep, order, saves }) =>
      Effect.gen(function* () {
        const place = inMemory()
        let writer: Writer | undefined
        for (const [step, { reload, score }] of saves.entries()) {
          if (writer === undefined || reload) writer = yield* open(place, { keep, order, score: "loss" })
          yield* save(place, writer, step, score === undefined ? {} : { loss: score })
        }
        const stored = yield* steps(place)
        const good = [...saves.keys()].filter((step) => Number.isFinite(saves[step].score ?? 0))
        const ladder = [3, 2, 1, 0, -1]
        const rung = (step: number) =>
          ((order === "max" ? ladder : ladder.toReversed()).indexOf(saves[step].score ?? Number.NaN) + 100) % 100
        const best = good.toSorted((a, b) => rung(a) - rung(b) || b - a).slice(0, keep)
        const needed = new Set([...best, ...good.slice(-1), saves.length - 1])
        expect(stored).toEqual(expect.arrayContaining([...needed]))
        const isLatestGood = good.includes(saves.length - 1)
        if (isLatestGood && good.length >= keep) expect(new Set(stored)).toEqual(needed)
        expect(stored.length).toBeLessThanOrEqual(isLatestGood ? keep + 1 : 2 * keep + 2)
      }),
    { fastCheck: { seed: 5, numRuns: 200 } }
  )

  it.effect("neither deletes a damaged checkpoint nor lets it take a good one's place", () =>
    Effect.gen(function* () {
      const place = inMemory()
      yield* filled(place, 2)
      yield* place.storage.remove(`${place.directory}/000002-step-2/weights`)
      yield* save(place, yield* open(place, { keep: 2 }), 3)
      expect(yield* steps(place)).toEqual([1, 2, 3])
    })
  )

  it.live("deletes nothing but its own, whatever links lead elsewhere", () =>
    Effect.gen(function* () {
      const place = onDisk()
      const outside = workspace({ precious: "data" })
      const writer = yield* filled(place, 1)
      const staged = yield* writer.stage
      symlinkSync(outside, join(staged, "link"))
      yield* writer.commit(staged, { step: 2, attempt: 0, metrics: {} })
      renameSync(join(place.directory, "000001-step-1"), join(outside, "moved"))
      symlinkSync(join(outside, "moved"), join(place.directory, "000001-step-1"))
      symlinkSync(outside, join(place.directory, ".regroup-work-link"))
      mkdirSync(join(place.directory, "notes"))

      yield* save(place, yield* open(place, { keep: 1 }), 3)
      expect(yield* steps(place)).toEqual([3])
      expect(readdirSync(outside, { recursive: true })).toEqual(expect.arrayContaining(["precious", "moved/weights"]))
      expect(existsSync(join(place.directory, "notes"))).toBe(true)
    })
  )

  it.effect("keeps the good ones, with one warning, through saves that are empty or not finite", () =>
    Effect.gen(function* () {
      const place = inMemory()
      const warnings: Array<string> = []
      const writer = yield* filled(place, 2, { keep: 2, ...warnTo(warnings) })
      for (let step = 3; step <= 6; step++) yield* writer.commit(yield* writer.stage, { step, attempt: 0, metrics: {} })
      expect(yield* steps(place)).toEqual([1, 2, 5, 6])
      expect(yield* latest(place)).toBe("000002-step-2")
      for (let step = 7; step <= 10; step++) yield* save(place, writer, step, { loss: Number.NaN })
      expect(yield* steps(place)).toEqual([1, 2, 9, 10])
      expect(warnings).toEqual([
        expect.stringContaining("000003-step-3 was saved, but it is empty"),
        expect.stringContaining('000007-step-7 was saved, but its metric "loss" is NaN')
      ])
    })
  )

  it.effect("prefers one that has files to an empty one, even if its loss is not finite", () =>
    Effect.gen(function* () {
      const place = inMemory()
      const writer = yield* open(place, { keep: 1 })
      yield* save(place, writer, 1, { loss: Number.NaN })
      for (const step of [2, 3]) yield* writer.commit(yield* writer.stage, { step, attempt: 0, metrics: { loss: 1 } })
      expect(yield* steps(place)).toEqual([1, 3])
    })
  )

  it.effect("tells a NaN loss from a metric that is always infinite", () =>
    Effect.gen(function* () {
      const [place, warnings] = [inMemory(), [] as Array<string>]
      const writer = yield* open(place, { keep: 1, ...warnTo(warnings) })
      for (const step of [1, 2, 3, 4])
        yield* save(place, writer, step, { best: Infinity, loss: step < 3 ? 1 : Number.NaN })
      expect(yield* steps(place)).toEqual([2, 4])
      expect(warnings).toEqual([
        expect.stringContaining('"best" is Infinity'),
        expect.stringContaining('"loss" is NaN')
      ])
    })
  )

  it.effect("checks the hashes of what will remain", () =>
    Effect.gen(function* () {
      const place = inMemory()
      const writer = yield* filled(place, 2, { keep: 2, hashes: true })
      for (const step of [3, 4, 5]) {
        const staged = yield* writer.stage
        yield* place.storage.write(`${staged}/weights`, "0000")
        const { entry } = yield* writer.commit(staged, { step, attempt: 0, metrics: {} })
        yield* place.storage.write(`${place.directory}/${entry.name}/weights`, "1111")
      }
      expect(yield* latest(place)).toBe("000002-step-2")
    })
  )

  it.effect.each([1, 3])("keeps a good one of %i when files are finished after their commit", (keep) =>
    Effect.gen(function* () {
      const place = inMemory()
      const warnings: Array<string> = []
      const writer = yield* filled(place, 3, { keep, ...warnTo(warnings) })
      for (let step = 4; step <= 9; step++) {
        const staged = yield* writer.stage
        yield* place.storage.write(`${staged}/weights`, "wei")
        const { entry } = yield* writer.commit(staged, { step, attempt: 0, metrics: {} })
        yield* place.storage.append(`${place.directory}/${entry.name}/weights`, "ghts")
      }
      yield* writer.settle
      expect(yield* latest(place)).toBe("000003-step-3")
      expect(warnings[0]).toContain("000004-step-4 has changed since its commit (weights has 7 bytes instead of 3)")
    })
  )
})

describe("the ranking", () => {
  const ranked = Effect.gen(function* () {
    const place = inMemory()
    const writer = yield* open(place, { keep: 2, score: "loss", order: "min" })
    for (const step of [1, 2, 3]) yield* save(place, writer, step, { loss: step, accuracy: step })
    return place
  })

  it.effect.each([{}, { score: "loss" }])("is kept by a job that gives only %j", (given) =>
    Effect.gen(function* () {
      const [place, warnings] = [yield* ranked, [] as Array<string>]
      yield* save(place, yield* open(place, { keep: 2, ...given, ...warnTo(warnings) }), 4, { loss: 4 })
      expect([yield* steps(place), warnings]).toEqual([[1, 2, 4], []])
    })
  )

  it.effect.each([{ order: "max" as const }, { score: "accuracy" }])("says what %j will delete", (given) =>
    Effect.gen(function* () {
      const [place, warnings] = [yield* ranked, [] as Array<string>]
      const writer = yield* open(place, { keep: 2, ...given, ...warnTo(warnings) })
      expect(warnings).toEqual([
        expect.stringMatching(/lowest "loss", and now keeps the highest .* deletes 000001-step-1$/)
      ])
      expect(yield* steps(place)).toEqual([1, 2, 3])
      yield* save(place, writer, 4, { loss: 4, accuracy: 4 })
      expect(yield* steps(place)).toEqual([3, 4])
    })
  )

  it.effect.each([
    { text: '\ufeff{ "version": 1, "score": "loss",\r\n"order": "min" }\r\n', says: undefined },
    { text: "", says: "Delete that file" },
    { text: '{"version":2}', says: "Upgrade Regroup" }
  ])("is read from $text, or refused", ({ says, text }) =>
    Effect.gen(function* () {
      const place = yield* ranked
      yield* place.storage.write(`${place.directory}/ranking.json`, text)
      if (says) expect((yield* Effect.flip(open(place, { keep: 1 }))).message).toContain(says)
      else yield* save(place, yield* open(place, { keep: 2 }), 4, { loss: 4 })
      expect(yield* steps(place)).toEqual([1, 2, says ? 3 : 4])
    })
  )
})
