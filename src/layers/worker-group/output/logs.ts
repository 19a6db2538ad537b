import { type Appender, openAppender } from "../../platform/appender.js"
import { describeCause } from "../../platform/files.js"
import type { FolderQueue } from "../../platform/folderQueue.js"
import { withinSize } from "./withinSize.js"

/** Warns of something once in a job, however often it happens. */
export type WarnOnce = (topic: string, message: string) => void

/** The most that waits for the disk, for all of a node's logs. */
const maxBytes = 64 * 1024 * 1024

/** The ranks' files in the run folder. A failure costs what could not be written, and a warning. */
export interface Logs {
  readonly queue: FolderQueue
  readonly open: (path: string, maxSize?: number) => Appender
  readonly save: (path: string, text: string) => void
}

export const makeLogs = (queue: FolderQueue, warn: WarnOnce): Logs => {
  const options = (path: string) => ({
    backlog: queue.backlog,
    maxBytes,
    onLoss: (cause: unknown) => warn("disk", `cannot write ${path} (${describeCause(cause)}); logs will be incomplete`)
  })
  return {
    queue,
    open: (path, maxSize) =>
      openAppender(queue, path, { ...options(path), append: maxSize ? withinSize(maxSize) : undefined }),
    save: (path, text) => {
      const file = openAppender(queue, path, { ...options(path), mode: "replace" })
      file.write(Buffer.from(text))
      file.close()
    }
  }
}
