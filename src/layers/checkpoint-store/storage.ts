import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import type * as Option from "effect/Option"
import { readRetries } from "../platform/files.js"

/** A file operation failed. The message is the system's own. */
export class StorageError extends Data.TaggedError("StorageError")<{
  readonly message: string
  /** It says nothing of the file, and may not happen again, as when a network file system loses its server. */
  readonly passing?: boolean | undefined
}> {}

export interface Item {
  /** Relative to the folder that was walked. */
  readonly path: string
  /** `other` is a link or a special file, which is never followed or opened. */
  readonly kind: "file" | "folder" | "other"
  readonly size: number
}

type Io<A = void> = Effect.Effect<A, StorageError>

/** All that checkpoints ask of a file system. Nothing is durable until it is synced. */
export interface Storage {
  readonly exists: (path: string) => Io<boolean>
  /** The names in a folder; none if it is missing. */
  readonly list: (folder: string) => Io<ReadonlyArray<string>>
  /** Everything below a folder, at any depth. */
  readonly walk: (folder: string) => Io<ReadonlyArray<Item>>
  readonly read: (file: string) => Io<Option.Option<Uint8Array>>
  readonly sha256: (file: string) => Io<string>
  readonly write: (file: string, content: string | Uint8Array) => Io
  readonly append: (file: string, content: string | Uint8Array) => Io
  /** Makes missing parents too. */
  readonly makeFolder: (folder: string) => Io
  readonly sync: (path: string) => Io
  readonly rename: (from: string, to: string) => Io
  /** Removes a file or a tree, if it is there. */
  readonly remove: (path: string) => Io
}

/** The same storage, with each operation wrapped. */
export const aroundEach = (
  storage: Storage,
  around: <A>(operation: Io<A>, path: string, name: keyof Storage) => Io<A>
): Storage => ({
  exists: (path) => around(storage.exists(path), path, "exists"),
  list: (folder) => around(storage.list(folder), folder, "list"),
  walk: (folder) => around(storage.walk(folder), folder, "walk"),
  read: (file) => around(storage.read(file), file, "read"),
  sha256: (file) => around(storage.sha256(file), file, "sha256"),
  write: (file, content) => around(storage.write(file, content), file, "write"),
  append: (file, content) => around(storage.append(file, content), file, "append"),
  makeFolder: (folder) => around(storage.makeFolder(folder), folder, "makeFolder"),
  sync: (path) => around(storage.sync(path), path, "sync"),
  rename: (from, to) => around(storage.rename(from, to), from, "rename"),
  remove: (path) => around(storage.remove(path), path, "remove")
})

const reads: ReadonlySet<keyof Storage> = new Set(["exists", "list", "walk", "read", "sha256"] as const)

/** The same storage, but a read that meets a passing error is tried again. */
export const withRetries = (storage: Storage): Storage =>
  aroundEach(storage, (operation, _path, name) =>
    reads.has(name)
      ? Effect.retry(operation, { schedule: readRetries, while: ({ passing }) => passing === true })
      : operation
  )

/** How many files are synced or hashed at once. */
export const concurrency = 8

/** Makes a folder's content durable, and gives what is in it. */
export const syncTree = (storage: Storage, folder: string): Io<ReadonlyArray<Item>> =>
  Effect.tap(storage.walk(folder), (items) =>
    Effect.forEach(
      items.filter((item) => item.kind !== "other"),
      (item) => storage.sync(`${folder}/${item.path}`),
      { concurrency, discard: true }
    )
  )

/** Readers see the old text or the new, even after a power cut. */
export const replaceDurably = (storage: Storage, folder: string, name: string, text: string): Io => {
  const draft = `${folder}/.${name}.new`
  return Effect.all([
    storage.remove(draft),
    storage.write(draft, text),
    storage.sync(draft),
    storage.rename(draft, `${folder}/${name}`),
    storage.sync(folder)
  ])
}
