import { createHash } from "node:crypto"
import { posix } from "node:path"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { type Item, type Storage, StorageError } from "./storage.js"

type Folder = Map<string, Folder | Uint8Array>

/** The checkpoint folder of a job that keeps its checkpoints in memory. */
export const memoryFolder = "/(memory)"

const partsOf = (path: string) => posix.resolve("/", path).split("/").filter(Boolean)

const itemsOf = (folder: Folder, prefix: string): Array<Item> =>
  [...folder].flatMap(([name, node]): Array<Item> => {
    const path = prefix + name
    return node instanceof Map
      ? [{ path, kind: "folder", size: 0 }, ...itemsOf(node, `${path}/`)]
      : [{ path, kind: "file", size: node.length }]
  })

/** A file system that does no I/O, so that `TestClock` alone drives a job that saves checkpoints. */
export const makeMemoryStorage = (): Storage => {
  const root: Folder = new Map()
  const find = (path: string) =>
    partsOf(path).reduce<Folder | Uint8Array | undefined>(
      (node, name) => (node instanceof Map ? node.get(name) : undefined),
      root
    )
  const need = <A>(path: string, is: (node: unknown) => node is A) =>
    Effect.suspend(() => {
      const node = find(path)
      return is(node) ? Effect.succeed<A>(node) : new StorageError({ message: `no such file or folder: ${path}` })
    })
  const isFolder = (node: unknown): node is Folder => node instanceof Map
  const isFile = (node: unknown): node is Uint8Array => node instanceof Uint8Array
  const isNode = (node: unknown) => isFolder(node) || isFile(node)
  const put = (path: string, node: Folder | Uint8Array) =>
    Effect.map(need(posix.dirname(path), isFolder), (parent) => void parent.set(posix.basename(path), node))
  const remove = (path: string) =>
    Effect.sync(() => {
      const parent = find(posix.dirname(path))
      if (isFolder(parent)) parent.delete(posix.basename(path))
    })
  const read = (file: string) => Effect.option(Effect.map(need(file, isFile), (bytes) => Uint8Array.from(bytes)))
  const makeFolder = (folder: string): Effect.Effect<void, StorageError> =>
    Effect.suspend(() =>
      find(folder) === undefined
        ? Effect.andThen(makeFolder(posix.dirname(folder)), () => (find(folder) ? Effect.void : put(folder, new Map())))
        : need(folder, isFolder)
    )
  return {
    exists: (path) => Effect.sync(() => find(path) !== undefined),
    list: (folder) => Effect.match(need(folder, isFolder), { onFailure: () => [], onSuccess: (it) => [...it.keys()] }),
    walk: (folder) => Effect.map(need(folder, isFolder), (it) => itemsOf(it, "")),
    read,
    sha256: (file) => Effect.map(need(file, isFile), (bytes) => createHash("sha256").update(bytes).digest("hex")),
    write: (file, content) => put(file, typeof content === "string" ? Buffer.from(content) : Uint8Array.from(content)),
    append: (file, content) =>
      Effect.flatMap(read(file), (old) => put(file, Buffer.concat([...Option.toArray(old), Buffer.from(content)]))),
    makeFolder,
    sync: (path) => need(path, isNode),
    rename: (from, to) => Effect.flatMap(need(from, isNode), (node) => Effect.andThen(put(to, node), remove(from))),
    remove
  }
}
