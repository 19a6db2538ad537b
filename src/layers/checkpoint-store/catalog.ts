import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import { CheckpointManagerInitializationError } from "../../errors/checkpoint.js"
import * as Format from "./format.js"
import { concurrency, replaceDurably, type Storage, StorageError } from "./storage.js"

/** A checkpoint folder. */
export interface Place {
  readonly storage: Storage
  readonly directory: string
}

export interface Catalog {
  /** Oldest first. */
  readonly entries: ReadonlyArray<Format.Entry>
  readonly setAside: ReadonlyArray<string>
}

export const unusable = ({ directory }: Place, reason: string, remedy: string) =>
  new CheckpointManagerInitializationError({ ranks: [], directory, reason, remedy })

export const startAfresh = "To start from nothing, name another --run-dir or --checkpoint-dir"

const upgrade = `Upgrade Regroup. ${startAfresh}.`

export const inaccessible = (place: Place) => (error: StorageError) =>
  unusable(place, error.message, "Check the folder's permissions and its file system, then run the job again.")

export const vanished = (place: Place, step: number) =>
  unusable(
    place,
    `this job had reached the checkpoint of step ${step} there, and the folder now holds none`,
    "It has been moved, deleted or unmounted. Bring it back, and run the job again."
  )

const byAge = (a: string, b: string) => Format.serialOf(a) - Format.serialOf(b)

const namesIn = (storage: Storage, folder: string) =>
  Effect.map(storage.list(folder), (names) => names.filter(Format.isName).sort(byAge))

/** Fails with what is wrong with the manifest. One from a newer Regroup is not damage, and stops the job. */
const readManifest = Effect.fnUntraced(function* (place: Place, name: string) {
  const bytes = yield* place.storage.read(`${place.directory}/${name}/${Format.manifestFile}`)
  if (Option.isNone(bytes)) {
    const there = yield* place.storage.exists(`${place.directory}/${name}`)
    return yield* new StorageError({ message: `its ${there ? "manifest" : "folder"} is missing` })
  }
  const manifest = Format.parseFile(Format.Manifest, bytes.value)
  if (Either.isRight(manifest)) return manifest.right
  const { newer, reason } = manifest.left
  if (newer) return yield* unusable(place, `the manifest of ${name} ${reason}`, upgrade)
  return yield* new StorageError({ message: `its manifest ${reason}` })
})

/** Checks a checkpoint against its manifest, and gives that. Added files do no harm. */
export const check = Effect.fnUntraced(function* (place: Place, name: string, depth: "sizes" | "hashes") {
  const folder = `${place.directory}/${name}`
  const manifest = yield* readManifest(place, name)
  const sizes = new Map((yield* place.storage.walk(folder)).map((item) => [item.path, item.size]))
  for (const { path, size } of manifest.files) {
    const found = sizes.get(path)
    if (found === undefined) return yield* new StorageError({ message: `${path} is missing` })
    if (found !== size) return yield* new StorageError({ message: `${path} has ${found} bytes instead of ${size}` })
  }
  const [changed] = yield* Effect.filter(
    manifest.files.filter((file) => depth === "hashes" && file.sha256 !== undefined),
    (file) => Effect.map(place.storage.sha256(`${folder}/${file.path}`), (hash) => hash !== file.sha256),
    { concurrency }
  )
  return changed ? yield* new StorageError({ message: `${changed.path} does not match its SHA-256` }) : manifest
})

/** Gives the manifest, or else the damage, or the passing error that kept it from being read. */
export const verify = (
  ...args: Parameters<typeof check>
): Effect.Effect<Either.Either<Format.Manifest, StorageError>, CheckpointManagerInitializationError> =>
  check(...args).pipe(
    Effect.map(Either.right),
    Effect.catchTag("StorageError", (error) => Effect.succeed(Either.left(error)))
  )

/**
 * The rename of a finished folder is the commit, and the index follows it. So a folder that the index lacks is taken
 * in, and an entry whose folder was set aside is dropped.
 */
const reconcile = Effect.fnUntraced(function* (place: Place, listed: Map<string, Format.Entry>) {
  const setAside = yield* namesIn(place.storage, `${place.directory}/${Format.asideFolder}`)
  for (const name of setAside) listed.delete(name)
  for (const name of yield* namesIn(place.storage, place.directory)) {
    if (listed.has(name)) continue
    const entry = yield* readManifest(place, name).pipe(
      Effect.map((found) => Format.entryOf(name, found)),
      Effect.catchTag("StorageError", (error) =>
        error.passing ? error : Effect.succeed({ name, metrics: {}, damaged: error.message })
      )
    )
    listed.set(name, entry)
  }
  return { entries: [...listed.values()].sort((a, b) => byAge(a.name, b.name)), setAside } satisfies Catalog
})

const readIndex = (place: Place): Effect.Effect<ReturnType<typeof Format.parseIndex>, StorageError> =>
  Effect.map(
    place.storage.read(`${place.directory}/${Format.indexFile}`),
    Option.match({ onNone: () => Either.right(new Map<string, Format.Entry>()), onSome: Format.parseIndex })
  )

const refuseIndex = (place: Place, { newer, reason }: Format.Unreadable) => {
  const rebuild = `Nothing was deleted. To make a new index from the folders, run: regroup checkpoints --rebuild ${place.directory}`
  return unusable(place, `${Format.indexFile} ${reason}`, newer ? upgrade : rebuild)
}

/** What the folder holds. It changes nothing, so it is safe beside a running job. */
export const readCatalog = (place: Place): Effect.Effect<Catalog, CheckpointManagerInitializationError> =>
  readIndex(place).pipe(
    Effect.flatMap((index) => Either.mapLeft(index, (error) => refuseIndex(place, error))),
    Effect.flatMap((listed) => reconcile(place, listed)),
    Effect.catchTag("StorageError", inaccessible(place))
  )

/** Writes a new index from the folders alone. The old one is kept beside it, and one of a newer version is refused. */
export const rebuildIndex = (place: Place): Effect.Effect<void, CheckpointManagerInitializationError> =>
  Effect.gen(function* () {
    const { directory, storage } = place
    const old = yield* readIndex(place)
    if (Either.isLeft(old) && old.left.newer) return yield* refuseIndex(place, old.left)
    const { entries } = yield* reconcile(place, new Map())
    const bytes = yield* storage.read(`${directory}/${Format.indexFile}`)
    if (Option.isSome(bytes)) {
      const taken = new Set(yield* storage.list(directory))
      let copy = 1
      while (taken.has(`${Format.indexFile}.old-${copy}`)) copy++
      yield* storage.write(`${directory}/${Format.indexFile}.old-${copy}`, bytes.value)
    }
    yield* replaceDurably(storage, directory, Format.indexFile, Format.printIndex(entries))
  }).pipe(Effect.catchTag("StorageError", inaccessible(place)))
