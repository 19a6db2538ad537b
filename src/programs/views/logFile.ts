/** Reads one log of a run in whole lines, while it may still be written. */
import { closeSync, fstatSync, openSync, readSync } from "node:fs"
import { StringDecoder } from "node:string_decoder"

const blockBytes = 256 * 1024

/** A longer line is shown in pieces. */
const maxLineLength = 1024 * 1024

/** So many of the last bytes that were read show whether `--max-log-size` has rewritten the file since. */
const markBytes = 256

const readAt = (fd: number, from: number, length: number) => {
  const block = Buffer.allocUnsafe(length)
  return block.subarray(0, readSync(fd, block, 0, length, from))
}

/** Where the file's last `count` lines begin. */
const startOfLast = (fd: number, count: number) => {
  const { size } = fstatSync(fd)
  let left = count
  for (let end = size - 1; end > 0 && left > 0; end -= blockBytes) {
    const from = Math.max(0, end - blockBytes)
    const block = readAt(fd, from, end - from)
    for (let at = block.length - 1; at >= 0; at--) if (block[at] === 0x0a && --left === 0) return from + at + 1
  }
  return count === 0 ? size : 0
}

export class LogFile {
  private offset: number | undefined
  private mark = Buffer.alloc(0)
  private held = ""
  private readonly decoder = new StringDecoder()

  /** With `tail`, it begins so many lines before the end. */
  constructor(
    private readonly path: string,
    private readonly tail: number | undefined
  ) {}

  /** The next lines, or nothing once all has been read. With `isOver`, an unfinished line counts too. */
  next(isOver: boolean): ReadonlyArray<string> | undefined {
    const fd = openSync(this.path, "r")
    try {
      this.offset ??= this.tail === undefined ? 0 : startOfLast(fd, this.tail)
      if (!readAt(fd, this.offset - this.mark.length, this.mark.length).equals(this.mark)) {
        Object.assign(this, { offset: startOfLast(fd, 1), mark: Buffer.alloc(0), held: "" })
        return ["[regroup: the log was shortened, so lines may be missing here]"]
      }
      const block = readAt(fd, this.offset, blockBytes)
      if (block.length === 0 && !(isOver && this.held !== "")) return undefined
      this.offset += block.length
      this.mark = Buffer.concat([this.mark, block.subarray(-markBytes)]).subarray(-markBytes)
      const lines = (this.held + this.decoder.write(block)).split("\n")
      this.held = block.length === 0 || (lines.at(-1)?.length ?? 0) > maxLineLength ? "" : (lines.pop() ?? "")
      return lines
    } finally {
      closeSync(fd)
    }
  }
}
