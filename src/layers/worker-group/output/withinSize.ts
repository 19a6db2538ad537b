import type { FileHandle } from "node:fs/promises"

const gap = Buffer.from("\n[regroup: output was left out here: see --max-log-size]\n")

/** The end that is kept passes through memory. */
const maxTailBytes = 16 * 1024 * 1024

/** Adds to a log that never passes `limit` bytes. When it is full, its first half stays, and then its last quarter. */
export const withinSize = (limit: number) => {
  const [headBytes, tailBytes] = [Math.floor(limit / 2), Math.min(maxTailBytes, Math.floor(limit / 4))]
  return async (file: FileHandle, bytes: Buffer): Promise<void> => {
    const { size } = await file.stat()
    if (size + bytes.length <= limit) return file.writeFile(bytes)
    const stored = Buffer.alloc(Math.min(size, Math.max(0, tailBytes - bytes.length)))
    await file.read(stored, 0, stored.length, size - stored.length)
    const tail = Buffer.concat([stored, bytes.subarray(-tailBytes)])
    const lineStart = tail.subarray(0, -1).indexOf("\n") + 1
    await (size < headBytes ? file.writeFile(bytes.subarray(0, headBytes - size)) : file.truncate(headBytes))
    await file.writeFile(Buffer.concat([gap, tail.subarray(lineStart < tail.length / 2 ? lineStart : 0)]))
  }
}
