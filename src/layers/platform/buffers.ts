import { maxChunkBytes } from "../../services/protocol/collective.js"

/*
 * Buffers for chunks, which are used again. New ones would cost a page fault for every 4 KiB, and a full garbage
 * collection for every 64 MiB: together, ten times as much as moving their bytes.
 */

const maxSpare = 64
const borrowed = new WeakSet<ArrayBufferLike>()
/** Weak, so that the memory goes back once no arrays are moving. */
let spare = new WeakRef<Array<ArrayBufferLike>>([])

/** Its bytes are arbitrary. It need not be given back. */
export const borrow = (length: number): Buffer => {
  if (length > maxChunkBytes || length < maxChunkBytes / 16) return Buffer.allocUnsafe(length)
  const buffer = spare.deref()?.pop() ?? Buffer.allocUnsafeSlow(maxChunkBytes).buffer
  borrowed.add(buffer)
  return Buffer.from(buffer, 0, length)
}

export const isBorrowed = (bytes: Uint8Array): boolean => borrowed.has(bytes.buffer)

/** Nothing may read the bytes after this. It does nothing to bytes that were not borrowed. */
export const giveBack = ({ buffer }: Uint8Array): void => {
  if (!borrowed.delete(buffer)) return
  const buffers = spare.deref()
  if (buffers === undefined) spare = new WeakRef([buffer])
  else if (buffers.length < maxSpare) buffers.push(buffer)
}
