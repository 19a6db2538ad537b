import { constants, openSync, readSync } from "node:fs"
import { type OnReadOpts, Socket, type SocketConstructorOpts } from "node:net"

export interface PipeReader {
  /** Reads what is in the pipe now. After a writer's exit that is all it wrote, whoever else still holds the pipe. */
  readonly drain: () => void
  readonly resume: () => void
  readonly close: () => void
}

const buffer = Buffer.allocUnsafe(64 * 1024)

/** A pipe holds 64 KiB unless it was enlarged, and then at most 1 MiB. More than that is from a living writer. */
const readsPerDrain = 17

/** Reads a named pipe. `onChunk` must not keep its chunk. If it returns false, reading pauses until `resume`. */
export const readPipe = (path: string, onChunk: (chunk: Buffer) => boolean): PipeReader => {
  const fd = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK)
  const options: SocketConstructorOpts & { onread: OnReadOpts } = {
    fd,
    readable: true,
    writable: false,
    onread: { buffer, callback: (size) => onChunk(buffer.subarray(0, size)) }
  }
  const socket = new Socket(options).on("error", () => {})
  const readNow = () => {
    try {
      return socket.destroyed ? 0 : readSync(fd, buffer)
    } catch {
      return 0
    }
  }
  const drain = () => {
    for (let reads = 0; reads < readsPerDrain; reads++) {
      const size = readNow()
      if (size === 0) return
      onChunk(buffer.subarray(0, size))
    }
  }
  return {
    drain,
    resume: () => void socket.resume(),
    close: () => {
      drain()
      socket.destroy()
    }
  }
}
