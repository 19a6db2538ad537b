import * as fs from "node:fs/promises"
import { dirname } from "node:path"
import { makeFolders } from "./files.js"
import type { FolderQueue } from "./folderQueue.js"

export interface Appender {
  /** Never waits. `done` is called when the bytes are in the file, or are lost. They must not change until then. */
  readonly write: (bytes: Buffer, done?: () => void) => void
  readonly close: () => void
}

export interface AppenderOptions {
  /**
   * `lines`: the file is made only for its first line, and if it ends in half a line, a new one is begun first.
   * `replace`: what it held is dropped.
   */
  readonly mode?: "lines" | "replace"
  /** What waits for the disk, here and in the files that share this count. Past `maxBytes`, further bytes are lost. */
  readonly backlog: { bytes: number }
  readonly maxBytes: number
  /** Takes the place of a plain write at the file's end. */
  readonly append?: ((handle: fs.FileHandle, bytes: Buffer) => Promise<void>) | undefined
  /** Hears why bytes were lost. Writing goes on once it can. */
  readonly onLoss: (cause: unknown) => void
}

const newline = Buffer.from("\n")

/** What Node spends on a waiting write, beside its bytes. */
const overhead = 256

const endsInHalfALine = async (handle: fs.FileHandle) => {
  const { size } = await handle.stat()
  return size > 0 && !(await handle.read(Buffer.alloc(1), 0, 1, size - 1)).buffer.equals(newline)
}

/** Makes the file and its folder, and adds to it. All that has gathered during one write goes out in the next. */
export const openAppender = (queue: FolderQueue, file: string, options: AppenderOptions): Appender => {
  const { append = (handle, bytes) => handle.writeFile(bytes), backlog, maxBytes, mode, onLoss } = options
  let batch: Array<{ readonly bytes: Buffer; readonly done: (() => void) | undefined }> | undefined
  let handle: fs.FileHandle | undefined
  let mayBeTorn = mode === "lines"

  const open = (): Promise<fs.FileHandle> => fs.open(file, mode === "replace" ? "w" : "a+")
  const flush = async () => {
    const taken = batch ?? []
    batch = undefined
    try {
      const opened: fs.FileHandle = handle ?? (await open().catch(() => makeFolders(dirname(file)).then(open)))
      handle = opened
      if (taken.length === 0) return
      const parts = taken.map(({ bytes }) => bytes)
      if (mayBeTorn && (await endsInHalfALine(opened))) parts.unshift(newline)
      mayBeTorn = mode === "lines"
      await append(opened, Buffer.concat(parts))
      mayBeTorn = false
    } catch (cause) {
      onLoss(cause)
    } finally {
      for (const { bytes, done } of taken) {
        backlog.bytes -= bytes.length + overhead
        done?.()
      }
    }
  }
  const nextBatch = () => {
    if (batch === undefined) void queue.run(file, flush)
    batch ??= []
    return batch
  }
  if (mode !== "lines" && backlog.bytes <= maxBytes) nextBatch()

  return {
    write: (bytes, done) => {
      if (backlog.bytes > maxBytes) {
        onLoss(`the disk is more than ${maxBytes / 2 ** 20} MiB behind`)
        return done?.()
      }
      backlog.bytes += bytes.length + overhead
      nextBatch().push({ bytes, done })
    },
    close: () => void queue.run(file, async () => handle?.close()).catch(onLoss)
  }
}
