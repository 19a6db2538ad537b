import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Either, Fiber, Option, TestClock } from "effect"
import { readCatalog, rebuildIndex, verify } from "../../src/layers/checkpoint-store/catalog.js"
import { StorageError, withRetries } from "../../src/layers/checkpoint-store/storage.js"
import { filled, inMemory, intercept, latest, onDisk, open, save, steps } from "./support.js"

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

  it.effect.each([
    { errors: 3, from: "000003-step-3", skips: [] },
    { errors: Number.POSITIVE_INFINITY, from: "000002-step-2", skips: ["000003-step-3: ESTALE"] }
  ])("tries a read again after $errors passing errors, and takes none for damage", ({ errors, from, skips }) =>
    Effect.gen(function* () {
      const place = inMemory()
      yield* filled(place, 3)
      const stale = intercept(place.storage, (_, [path]) =>
        path.includes("step-3") && errors-- > 0 ? new StorageError({ message: "ESTALE", passing: true }) : Effect.void
      )
      const faulty = { ...place, storage: withRetries(stale) }
      const skipped: Array<string> = []
      const job = yield* Effect.fork(Effect.zipLeft(latest(faulty, skipped), open(faulty, { keep: 3 })))
      yield* TestClock.adjust("1 minute")
      expect([yield* Fiber.join(job), skipped]).toEqual([from, skips])
      expect((yield* readCatalog(place)).entries.filter(({ damaged }) => damaged)).toEqual([])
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
      expect(work.filter((operation) => operation.startsWith("list"))).toEqual([])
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
      expect(error.message).toContain("has taken it over")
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
