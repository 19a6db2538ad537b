import { createHash } from "node:crypto"
import { createReadStream } from "node:fs"
import * as fs from "node:fs/promises"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { codeOf, isPassing, makeFolders, onDisk } from "../platform/files.js"
import { type Item, type Storage, StorageError } from "./storage.js"

// Effect's FileSystem follows links in `stat`, and a link in a checkpoint may lead anywhere.

const failure = (error: unknown) =>
  new StorageError({
    message: error instanceof Error ? error.message : String(error),
    passing: isPassing(error)
  })

/**
 * A call that hangs keeps one of Node's four threads for files, whatever becomes of its fiber. The run folder, the
 * console and the look-up of host names need the others.
 */
const threads = Effect.unsafeMakeSemaphore(2)

const io = <A>(run: (signal: AbortSignal) => Promise<A>) =>
  Effect.uninterruptibleMask((restore) =>
    Effect.flatMap(restore(threads.take(1)), () => {
      const abort = new AbortController()
      const call = onDisk(run(abort.signal)).finally(() => Effect.runSync(threads.release(1)))
      call.catch(() => {})
      return Effect.onInterrupt(restore(Effect.tryPromise({ try: () => call, catch: failure })), () =>
        Effect.sync(() => abort.abort())
      )
    })
  )

const on =
  <A>(code: string, fallback: A) =>
  (error: unknown): A => {
    if (codeOf(error) === code) return fallback
    throw error
  }

const walk = async (folder: string, prefix: string): Promise<Array<Item>> => {
  const below = async (name: string): Promise<Array<Item>> => {
    const path = prefix + name
    const stats = await fs.lstat(`${folder}/${name}`)
    if (!stats.isDirectory()) return [{ path, kind: stats.isFile() ? "file" : "other", size: stats.size }]
    return [{ path, kind: "folder", size: 0 }, ...(await walk(`${folder}/${name}`, `${path}/`))]
  }
  const items: Array<Item> = []
  for (const name of await fs.readdir(folder)) for (const item of await below(name)) items.push(item)
  return items
}

export const diskStorage: Storage = {
  exists: (path) => io(() => fs.stat(path).then(() => true, on("ENOENT", false))),
  list: (folder) => io(() => fs.readdir(folder).catch(on("ENOENT", []))),
  walk: (folder) => io(() => walk(folder, "")),
  read: (file) => io(() => fs.readFile(file).then(Option.some<Uint8Array>, on("ENOENT", Option.none()))),
  sha256: (file) =>
    io(async (signal) => {
      const hash = createHash("sha256")
      for await (const chunk of createReadStream(file, { highWaterMark: 1 << 20, signal })) hash.update(chunk)
      return hash.digest("hex")
    }),
  write: (file, content) => io(() => fs.writeFile(file, content)),
  append: (file, content) => io(() => fs.appendFile(file, content)),
  makeFolder: (folder) => io(() => makeFolders(folder)),
  sync: (path) =>
    io(async () => {
      const handle = await fs.open(path, "r")
      // Some network and FUSE file systems have no sync for folders, and say so with EINVAL.
      await handle
        .sync()
        .catch(on("EINVAL", undefined))
        .finally(() => handle.close())
    }),
  rename: (from, to) => io(() => fs.rename(from, to)),
  remove: (path) => io(() => fs.rm(path, { recursive: true, force: true }))
}
