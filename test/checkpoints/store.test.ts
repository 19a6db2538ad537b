import {
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  symlinkSync,
  writeFileSync
} from "node:fs"
import { dirname, join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Either, FastCheck, Option } from "effect"
import { type Place, readCatalog, rebuildIndex, verify } from "../../src/layers/checkpoint-store/catalog.js"
import { diskStorage } from "../../src/layers/checkpoint-store/diskStorage.js"
import { makeMemoryStorage } from "../../src/layers/checkpoint-store/memoryStorage.js"
import { resume } from "../../src/layers/checkpoint-store/resume.js"
import { type Storage, StorageError } from "../../src/layers/checkpoint-store/storage.js"
import { openWriter, type Writer, type WriterOptions, workFolder } from "../../src/layers/checkpoint-store/writer.js"
import { workspace } from "../support/job.js"

const inMemory = (): Place => ({ storage: makeMemoryStorage(), directory: "/run/checkpoints" })
const onDisk = (): Place => ({ storage: diskStorage, directory: join(workspace(), "checkpoints") })

const open = (place: Place, options: Partial<WriterOptions> = {}) =>
  openWriter(place, workFolder(place), { damaged: new Map(), onTrouble: () => Effect.void, ...options })

const save = Effect.fnUntraced(function* (place: Place, writer: Writer, step: number, metrics = {}) {
  const staged = yield* writer.stage
  yield* place.storage.write(`${staged}/weights`, `weights of step ${step}`)
  yield* (yield* writer.commit(staged, { step, attempt: 0, metrics })).purge
})

const filled = Effect.fnUntraced(function* (place: Place, count: number, options: Partial<WriterOptions> = {}) {
  const writer = yield* open(place, options)
  for (let step = 1; step <= count; step++) yield* save(place, writer, step)
  return writer
})

const latest = (place: Place, skipped: Array<string> = []) =>
  resume(place, {
    onSkip: (name, damage) => Effect.sync(() => void skipped.push(`${name}: ${damage}`)),
    onSetAside: () => Effect.void
  }).pipe(Effect.map((resumed) => resumed?.entry.name))

const steps = ({ directory, storage }: Place) =>
  Effect.map(storage.list(directory), (names) =>
    names
      .flatMap((name) => name.match(/^\d+-step-(\d+)$/)?.[1] ?? [])
      .map(Number)
      .sort((a, b) => a - b)
  )

/** Runs `before` ahead of each operation. */
const intercept = (
  storage: Storage,
  before: (name: string, args: Array<string>) => Effect.Effect<unknown, StorageError>
) =>
  Object.fromEntries(
    Object.entries(storage).map(([name, run]) => [
      name,
      (...args: Array<string>) =>
        Effect.andThen(
          Effect.suspend(() => before(name, args)),
          () => run(...args)
        )
    ])
  ) as unknown as Storage

describe("retention", () => {
  const score = FastCheck.constantFrom(Number.NaN, undefined, Infinity, -Infinity, -1, 0, 1, 2, 3)

  it.effect.prop(
    "keeps the best and the latest, with NaN and missing scores last, across reloads",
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
        const ladder = [Infinity, 3, 2, 1, 0, -1, -Infinity]
        const rung = (step: number) =>
          ((order === "max" ? ladder : ladder.toReversed()).indexOf(saves[step].score ?? Number.NaN) + 100) % 100
        const best = [...saves.keys()].sort((a, b) => rung(a) - rung(b) || b - a).slice(0, keep)
        expect(new Set(yield* steps(place))).toEqual(new Set([...best, saves.length - 1]))
      }),
    { fastCheck: { seed: 5, numRuns: 60 } }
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
})

describe("resuming", () => {
  it.live("skips and keeps what is truncated, incomplete, changed or gone", () =>
    Effect.gen(function* () {
      const place = onDisk()
      yield* filled(place, 6, { hashes: true })
      const at = (step: number, file = "") => join(place.directory, `00000${step}-step-${step}`, file)
      writeFileSync(at(1, "added later"), "does no harm")
      writeFileSync(at(2, "weights"), "weights of step X")
      writeFileSync(at(3, "weights"), "weigh")
      rmSync(at(4, "weights"))
      writeFileSync(at(5, ".regroup-manifest.json"), "{")
      rmSync(at(6), { recursive: true })
      const skipped: Array<string> = []
      expect(yield* latest(place, skipped)).toBe("000001-step-1")
      expect(skipped).toEqual([
        "000006-step-6: its folder is missing",
        "000005-step-5: its manifest is corrupt (it is not valid JSON in UTF-8)",
        "000004-step-4: weights is missing",
        "000003-step-3: weights has 5 bytes instead of 17",
        "000002-step-2: weights does not match its SHA-256"
      ])
      expect(yield* steps(place)).toEqual([1, 2, 3, 4, 5])
    })
  )

  it.effect("refuses to start from nothing when none is intact", () =>
    Effect.gen(function* () {
      const place = inMemory()
      expect(yield* latest(place)).toBeUndefined()
      yield* filled(place, 1)
      yield* place.storage.remove(`${place.directory}/000001-step-1`)
      expect((yield* Effect.flip(latest(place))).message).toMatch(
        /none is intact.*folder is missing.*another --run-dir/
      )
    })
  )
})

describe("the index", () => {
  const edited = Effect.fnUntraced(function* (edit: (text: string) => string | Uint8Array) {
    const place = onDisk()
    yield* filled(place, 3)
    const file = join(place.directory, "index.jsonl")
    writeFileSync(file, edit(readFileSync(file, "utf8")))
    return place
  })

  it.live.each([
    { what: "a torn last line", edit: (text: string) => text.slice(0, -20) },
    { what: "zeros from a power cut", edit: (text: string) => `${text}\0\0\0` },
    { what: "a byte order mark and CRLF", edit: (text: string) => `\ufeff${text.replaceAll("\n", "\r\n")}` },
    { what: "blank lines", edit: (text: string) => `\n${text.replaceAll("\n", "\n \n")}` },
    { what: "lines taken out", edit: (text: string) => text.split("\n")[0] }
  ])("is read with $what, and can be added to", ({ edit }) =>
    Effect.gen(function* () {
      const place = yield* edited(edit)
      expect(yield* latest(place)).toBe("000003-step-3")
      yield* save(place, yield* open(place), 4)
      expect((yield* readCatalog(place)).entries).toHaveLength(4)
    })
  )

  it.live.each([
    { edit: (text: string) => Buffer.from(`\ufeff${text}`, "utf16le"), says: "line 1: it is not valid JSON in UTF-8" },
    { edit: () => "", says: "it is empty" },
    { edit: () => "{not json", says: "line 1: it is not valid JSON" },
    { edit: (text: string) => text.replace('"op"', "op"), says: "line 2: it is not valid JSON" },
    { edit: (text: string) => text.replace("000002-step-2", "../.."), says: 'line 3: name: "../.." is not a name' }
  ])("is refused, and can be rebuilt: $says", ({ edit, says }) =>
    Effect.gen(function* () {
      const place = yield* edited(edit)
      const files = () => readdirSync(place.directory, { recursive: true })
      const [before, text] = [files(), readFileSync(join(place.directory, "index.jsonl"), "utf8")]
      for (const error of [yield* Effect.flip(latest(place)), yield* Effect.flip(open(place, { keep: 1 }))]) {
        expect(error._tag).toBe("CheckpointManagerInitializationError")
        expect(error.message).toContain(says)
        expect(error.message).toContain(`regroup checkpoints --rebuild ${place.directory}`)
      }
      expect(files()).toEqual(before)
      yield* rebuildIndex(place)
      expect(yield* latest(place)).toBe("000003-step-3")
      expect(readFileSync(join(place.directory, "index.jsonl.old-1"), "utf8")).toBe(text)
    })
  )

  it.live("is neither read nor rebuilt if it is from a newer version", () =>
    Effect.gen(function* () {
      const place = yield* edited((text) => text.replace('"version":1', '"version":2'))
      expect((yield* Effect.flip(latest(place))).message).toMatch(/has version 2.*Upgrade Regroup/)
      expect((yield* Effect.flip(rebuildIndex(place))).message).toMatch(/has version 2/)
    })
  )
})

describe("a commit", () => {
  it.effect("does the same work with 1,000 stored as with 100", () =>
    Effect.gen(function* () {
      const workWith = Effect.fnUntraced(function* (stored: number) {
        const work: Array<string> = []
        const base = inMemory()
        const storage = intercept(base.storage, (name, args) =>
          Effect.sync(() => work.push(`${name} ${args.join().replace(/work-\w+|\d+/g, "").length}`))
        )
        const place = { ...base, storage }
        const writer = yield* filled(place, stored, { keep: stored })
        work.length = 0
        yield* save(place, writer, 5000)
        return work
      })
      const work = yield* workWith(100)
      expect(yield* workWith(1000)).toEqual(work)
      expect(work.filter((operation) => /^(list|read)/.test(operation))).toEqual([])
    })
  )

  it.effect("is refused to a writer that another has replaced, even if its ranks make their folder again", () =>
    Effect.gen(function* () {
      const place = inMemory()
      const old = yield* filled(place, 1)
      const staged = yield* old.stage
      yield* open(place)
      yield* place.storage.makeFolder(staged)
      const error = yield* Effect.flip(old.commit(staged, { step: 2, attempt: 0, metrics: {} }))
      expect(error.message).toContain("has taken over")
      expect(yield* steps(place)).toEqual([1])
    })
  )

  it.effect("waits for the job to confirm that this node still leads it", () =>
    Effect.gen(function* () {
      const place = inMemory()
      const asked = yield* Effect.makeLatch()
      const writer = yield* open(place, { confirm: Effect.andThen(asked.open, Effect.never) })
      yield* Effect.raceFirst(save(place, writer, 1), asked.await)
      expect(yield* steps(place)).toEqual([])
    })
  )

  it.effect.each(["a power cut", "a full disk"])("survives %s at each of its operations", (disaster) =>
    Effect.gen(function* () {
      for (let at = 0, struck = true; struck; at++) {
        const place = inMemory()
        const disk = place.storage
        yield* filled(place, 1)
        // What a power cut takes back: writes to a file, and renames into a folder, since that was last synced.
        let unsynced: Array<{ path: string; old: Option.Option<Uint8Array> }> = []
        let renames: Array<[from: string, to: string]> = []
        let count = 0
        const storage = intercept(disk, (name, [path, to]) =>
          Effect.gen(function* () {
            if (count++ >= at && (disaster === "a power cut" || /write|append|makeFolder|sync/.test(name))) {
              return yield* new StorageError({ message: disaster })
            }
            if (name === "write" || name === "append") unsynced.unshift({ path, old: yield* disk.read(path) })
            if (name === "sync") {
              unsynced = unsynced.filter((write) => write.path !== path)
              renames = renames.filter(([, to]) => dirname(to) !== path)
            }
            if (name !== "rename") return
            if (/step-\d+$/.test(to) && dirname(to) === place.directory) renames.push([path, to])
            for (const write of unsynced) write.path = write.path.replace(path, to)
          })
        )
        const faulty = { ...place, storage }
        const saved = yield* Effect.isSuccess(Effect.flatMap(open(faulty, { keep: 1 }), (it) => save(faulty, it, 2)))
        struck = count > at
        if (disaster === "a power cut") {
          for (const { old, path } of unsynced)
            yield* Effect.ignore(
              disk.write(
                path,
                Option.getOrElse(old, () => "")
              )
            )
          if (saved) for (const [, to] of renames) yield* disk.remove(to)
        }
        const skipped: Array<string> = []
        expect(yield* latest(place, skipped)).toMatch(saved ? /step-2$/ : /step-[12]$/)
        expect(skipped).toEqual([])
        yield* save(place, yield* open(place, { keep: 1 }), 3)
        const { entries } = yield* readCatalog(place)
        expect(yield* steps(place)).toEqual([3])
        expect(Either.isRight(yield* verify(place, entries.at(-1)?.name ?? "", "sizes"))).toBe(true)
      }
    })
  )
})
