import { randomBytes } from "node:crypto"
import { dirname } from "node:path"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import type { CheckpointManagerInitializationError } from "../../errors/checkpoint.js"
import { type Place, readCatalog, verify } from "./catalog.js"
import * as Format from "./format.js"
import { makeRetainer, type Retention } from "./retention.js"
import { concurrency, replaceDurably, StorageError, syncTree } from "./storage.js"

export interface WriterOptions extends Retention {
  readonly hashes?: boolean | undefined
  /** What resuming found wrong, by checkpoint. */
  readonly damaged: ReadonlyMap<string, string>
  /** Runs just before each commit, and never returns if this node no longer speaks for its job. */
  readonly confirm?: Effect.Effect<void> | undefined
  /** Hears of trouble that leaves every commit standing. */
  readonly onTrouble: (message: string) => Effect.Effect<void>
}

interface Committed {
  readonly entry: Format.Entry
  readonly bytes: number
  /** Frees the space of what retention took out. It can be slow, and nobody need wait for it. */
  readonly purge: Effect.Effect<void>
}

/** The right to add checkpoints to a folder. It lasts until another writer is opened there. */
export interface Writer {
  /** Makes an empty folder that no other save has used. */
  readonly stage: Effect.Effect<string, StorageError>
  /** Turns a staged folder into a checkpoint, or fails and leaves the stored ones untouched. */
  readonly commit: (
    staged: string,
    about: Pick<Format.Manifest, "step" | "attempt" | "metrics">,
    spared?: () => string | undefined
  ) => Effect.Effect<Committed, StorageError>
  readonly discard: (staged: string) => Effect.Effect<void>
}

/** Not from `Random`: two jobs with one seed must still get different names. */
export const workFolder = ({ directory }: Place): string =>
  `${directory}/${Format.workPrefix}${randomBytes(6).toString("hex")}`

/** An earlier writer commits by renaming out of its work folder, so it can commit nothing once that has moved. */
const evictWriters = Effect.fnUntraced(function* (place: Place, mine: string | undefined) {
  for (const name of yield* place.storage.list(place.directory)) {
    const folder = `${place.directory}/${name}`
    if (!name.startsWith(Format.workPrefix) || folder === mine) continue
    const moved = workFolder(place)
    yield* place.storage.rename(folder, moved).pipe(
      Effect.andThen(Effect.ignore(place.storage.remove(moved))),
      // Its owner may have removed it meanwhile.
      Effect.catchAll((error) => Effect.whenEffect(Effect.fail(error), place.storage.exists(folder)))
    )
  }
})

/** Only this reads or writes the whole index. A commit adds a line to it. */
export const openWriter = Effect.fn("Checkpoints.openWriter")(function* (
  place: Place,
  work: string,
  options: WriterOptions
): Effect.fn.Return<Writer, StorageError | CheckpointManagerInitializationError> {
  const { directory, storage } = place
  // Nothing in a folder that cannot be read is touched.
  yield* readCatalog(place)
  yield* evictWriters(place, work)
  const owner = `${work}/owner`
  yield* storage.makeFolder(work)
  yield* storage.write(owner, "")
  yield* storage.sync(dirname(directory))

  const catalog = yield* readCatalog(place)
  const entries = yield* Effect.forEach(catalog.entries, (entry) => {
    const damaged = options.damaged.get(entry.name) ?? entry.damaged
    if (damaged !== undefined || options.keep === undefined) return Effect.succeed({ ...entry, damaged })
    return Effect.map(verify(place, entry.name, "sizes"), (checked) =>
      Either.isLeft(checked) ? { ...entry, damaged: checked.left } : entry
    )
  })
  yield* replaceDurably(storage, directory, Format.indexFile, Format.printIndex(entries))

  const retain = makeRetainer(
    options,
    entries.filter((entry) => entry.damaged === undefined)
  )
  const names = [...entries.map((entry) => entry.name), ...catalog.setAside]
  let serial = names.reduce((highest, name) => Math.max(highest, Format.serialOf(name)), 0)
  let stages = 0
  let indexTorn = false
  const oneAtATime = yield* Effect.makeSemaphore(1)

  // A writer's own `mkdir -p` can bring the work folder back, but not this file.
  const stillOwner = Effect.unlessEffect(
    new StorageError({ message: `a later attempt or another job has taken over ${directory}` }),
    storage.exists(owner)
  )

  const seal: (...args: Parameters<Writer["commit"]>) => Effect.Effect<number, StorageError> = Effect.fnUntraced(
    function* (staged, about) {
      const file = `${staged}/${Format.manifestFile}`
      // One that came with a copy of an earlier checkpoint may be a link to that checkpoint's own.
      yield* storage.remove(file)
      const files = yield* Effect.forEach(
        (yield* syncTree(storage, staged)).filter((item) => item.kind !== "folder"),
        ({ kind, path, size }) =>
          options.hashes && kind === "file"
            ? Effect.map(storage.sha256(`${staged}/${path}`), (sha256) => ({ path, size, sha256 }))
            : Effect.succeed({ path, size }),
        { concurrency }
      )
      yield* storage.write(file, Format.printLine(Format.Manifest, { version: Format.formatVersion, ...about, files }))
      yield* storage.sync(file)
      yield* storage.sync(staged)
      return files.reduce((sum, { size }) => sum + size, 0)
    }
  )

  /** A failed write may leave half a line, which is harmless only while it is the last. The next writer mends it. */
  const log = (lines: string) =>
    Effect.suspend(() => {
      if (indexTorn) return Effect.void
      const index = `${directory}/${Format.indexFile}`
      // Appending to an index that was deleted under the job would make one without a version.
      return Effect.andThen(storage.sync(index), storage.append(index, lines)).pipe(
        Effect.andThen(storage.sync(index)),
        Effect.catchAll((error) => {
          indexTorn = true
          return options.onTrouble(`${index} was not updated, and the next attempt will mend it: ${error.message}`)
        })
      )
    })

  const quietly = (path: string, removal: Effect.Effect<unknown, StorageError>) =>
    Effect.catchAll(removal, (error) => options.onTrouble(`${path} was not deleted: ${error.message}`))
  const discard = (path: string) => Effect.asVoid(quietly(path, storage.remove(path)))

  const publish = Effect.fnUntraced(function* (...[staged, about, spared]: Parameters<Writer["commit"]>) {
    const entry = { name: Format.nameOf(++serial, about.step), metrics: about.metrics }
    yield* storage.rename(staged, `${directory}/${entry.name}`)
    yield* storage.sync(directory)
    const surplus = retain(entry, spared?.()).map(({ name }) => name)
    yield* log(Format.printAdd(entry) + surplus.map(Format.printDrop).join(""))
    // Moved first, so that a crash leaves no half-deleted folder under a checkpoint's name.
    for (const name of surplus) yield* quietly(name, storage.rename(`${directory}/${name}`, `${work}/${name}`))
    return { entry, purge: Effect.forEach(surplus, (name) => discard(`${work}/${name}`), { discard: true }) }
  })

  return {
    stage: Effect.suspend(() => {
      const folder = `${work}/save-${++stages}`
      return stillOwner.pipe(Effect.andThen(storage.makeFolder(folder)), Effect.as(folder))
    }),
    commit: Effect.fn("Checkpoints.commit")(function* (staged, about, spared) {
      const bytes = yield* Effect.tapError(seal(staged, about), () => stillOwner)
      yield* options.confirm ?? Effect.void
      yield* stillOwner
      return { bytes, ...(yield* oneAtATime.withPermits(1)(Effect.uninterruptible(publish(staged, about, spared)))) }
    }),
    discard
  }
})
