import * as Data from "effect/Data"
import * as Effect from "effect/Effect"
import type * as Option from "effect/Option"

/** A file operation failed. The message is the system's own. */
export class StorageError extends Data.TaggedError("StorageError")<{ readonly message: string }> {}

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
  readonly append: (file: string, text: string) => Io
  /** Makes missing parents too. */
  readonly makeFolder: (folder: string) => Io
  readonly sync: (path: string) => Io
  readonly rename: (from: string, to: string) => Io
  /** Removes a file or a tree, if it is there. */
  readonly remove: (path: string) => Io
}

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
