import type { OnReadOpts, Socket } from "node:net"
import * as Predicate from "effect/Predicate"
import { maxFrameBytes } from "../../services/Protocol.js"
import { borrow } from "./buffers.js"

/*
 * Frames are lines of JSON. This is the hot path of every collective, so it is plain synchronous code for Node's
 * callbacks. A frame's field `bytes` travels raw, after a line that gives its length as `bytesFollow`.
 */

/** How deeply arrays and objects may nest in a frame. */
export const maxFrameDepth = 128

const newline = 0x0a

/** A frame as it is written. */
export type Written = string | readonly [line: string, bytes: Uint8Array]

export const toWritten = (frame: unknown): Written => {
  if (!Predicate.hasProperty(frame, "bytes") || !(frame.bytes instanceof Uint8Array))
    return `${JSON.stringify(frame)}\n`
  return [`${JSON.stringify({ ...frame, bytes: undefined, bytesFollow: frame.bytes.length })}\n`, frame.bytes]
}

/** The bytes are not copied, so they must not change until they have been sent. */
export const writeFrame = (socket: Socket, frame: Written): void => {
  if (!socket.writable) return
  if (typeof frame === "string") return void socket.write(frame)
  socket.cork()
  for (const part of frame) socket.write(part)
  socket.uncork()
}

const isTooDeep = (text: string): boolean => {
  if (text.length <= 2 * maxFrameDepth) return false
  let depth = 0
  for (let at = 0; at < text.length; at++) {
    const char = text[at]
    if (char === "[" || char === "{") {
      if (++depth > maxFrameDepth) return true
    } else if (char === "]" || char === "}") depth--
    else if (char === '"') at = endOfString(text, at)
  }
  return false
}

const endOfString = (text: string, opening: number): number => {
  for (let at = text.indexOf('"', opening + 1); at !== -1; at = text.indexOf('"', at + 1)) {
    let slashes = 0
    while (text[at - 1 - slashes] === "\\") slashes++
    if (slashes % 2 === 0) return at
  }
  return text.length
}

export interface FrameParser {
  (chunk: Buffer): string | undefined
  /** Where the next bytes belong, if that is known. Reading them straight into it saves a copy. */
  readonly room: () => Buffer | undefined
}

/**
 * Makes a parser for one connection. Give it each chunk; it keeps no reference to one. `onFrame` may refuse a frame by
 * returning a reason. The parser returns the first such reason, or its own, and is of no use after that.
 */
export const frameParser = (
  onFrame: (frame: unknown) => string | undefined,
  maxBytes: number = maxFrameBytes
): FrameParser => {
  const tooLong = `a frame is longer than ${maxBytes} bytes`
  // One growing buffer, since a list of chunks would cost far more than its bytes if they came one at a time.
  let held = Buffer.alloc(0)
  let size = 0
  let fault: string | undefined
  let unfilled: { readonly frame: object; readonly bytes: Buffer; filled: number } | undefined

  const hold = (part: Buffer) => {
    if (size + part.length > held.length) {
      const larger = Buffer.allocUnsafe(Math.min(maxBytes, 2 * (size + part.length)))
      held.copy(larger, 0, 0, size)
      held = larger
    }
    size += part.copy(held, size)
  }

  const parse = (text: string): string | undefined => {
    if (isTooDeep(text)) return `a frame is nested more than ${maxFrameDepth} deep`
    let frame: unknown
    try {
      frame = JSON.parse(text)
    } catch {
      return text.trim() === "" ? undefined : "a frame is not JSON"
    }
    if (!Predicate.hasProperty(frame, "bytesFollow")) return onFrame(frame)
    const length = frame.bytesFollow
    if (typeof length !== "number" || !Number.isInteger(length) || length < 0) return "a frame has a bad bytesFollow"
    if (length > maxBytes) return tooLong
    const bytes = borrow(length)
    if (length === 0) return onFrame({ ...frame, bytes })
    unfilled = { frame, bytes, filled: 0 }
    return undefined
  }

  /** Gives how many bytes it took. */
  const fill = (target: NonNullable<typeof unfilled>, chunk: Buffer, start: number) => {
    const { bytes, frame } = target
    const inPlace = chunk.buffer === bytes.buffer && chunk.byteOffset + start === bytes.byteOffset + target.filled
    const taken = inPlace ? chunk.length : chunk.copy(bytes, target.filled, start)
    target.filled += taken
    if (target.filled === bytes.length) {
      unfilled = undefined
      fault = onFrame({ ...frame, bytes })
    }
    return taken
  }

  const push = (chunk: Buffer) => {
    for (let start = 0; fault === undefined && start < chunk.length; ) {
      if (unfilled !== undefined) {
        start += fill(unfilled, chunk, start)
        continue
      }
      const found = chunk.indexOf(newline, start)
      const end = found === -1 ? chunk.length : found
      if (size + end - start > maxBytes) fault = tooLong
      else if (found === -1) hold(chunk.subarray(start))
      else if (size === 0) fault = parse(chunk.toString("utf8", start, end))
      else {
        hold(chunk.subarray(start, end))
        const text = held.toString("utf8", 0, size)
        held = Buffer.alloc(0)
        size = 0
        fault = parse(text)
      }
      start = end + 1
    }
    return fault
  }
  return Object.assign(push, { room: () => unfilled?.bytes.subarray(unfilled.filled) })
}

/** Gives each of the socket's frames to `onFrame`, and destroys the socket at the first that is refused. */
export const readFrames = (
  socket: Socket,
  onFrame: (frame: unknown) => string | undefined,
  maxBytes?: number
): void => {
  const parse = frameParser(onFrame, maxBytes)
  socket.on("data", (chunk) => parse(chunk) === undefined || socket.destroy())
}

/** A parser keeps no reference to what it is given, so all sockets can read into the same buffer. */
const scratch = Buffer.allocUnsafeSlow(64 * 1024)

/** A socket's `onread` option, for reading without new buffers. `onChunk` must give each chunk to the parser. */
export const readingFor = (parse: FrameParser, onChunk: (chunk: Buffer) => void): OnReadOpts => ({
  buffer: () => parse.room() ?? scratch,
  callback: (length, buffer) => {
    onChunk(Buffer.from(buffer.buffer, buffer.byteOffset, length))
    return true
  }
})
