import { limits, overheadBytes, Refusal } from "./limits.js"

/*
 * The requests of PyTorch's TCPStore, from torch 2.1 to 2.14. A request is an opcode and its fields, with no length
 * before it, and its integers are little-endian. python/regroup/_adapters/store.py keeps other versions away.
 */

/** Keys are bytes, held as latin1 text. */
export type Request =
  | { readonly op: "numKeys" | "listKeys" | "cancelWait" }
  | { readonly op: "get" | "deleteKey" | "queuePop" | "queueLen"; readonly key: string }
  | { readonly op: "set" | "append" | "queuePush"; readonly key: string; readonly value: Buffer }
  | { readonly op: "add" | "barrier"; readonly key: string; readonly amount: bigint }
  | { readonly op: "compareSet"; readonly key: string; readonly expected: Buffer; readonly value: Buffer }
  | { readonly op: "check" | "wait" | "multiGet"; readonly keys: ReadonlyArray<string> }
  | { readonly op: "multiSet"; readonly entries: ReadonlyArray<readonly [string, Buffer]> }
  | { readonly op: "ping"; readonly nonce: Buffer }

/** By opcode, in torch 2.1. */
const oldOps = [
  "set",
  "compareSet",
  "get",
  "add",
  "check",
  "wait",
  "numKeys",
  "deleteKey",
  "append",
  "multiGet",
  "multiSet",
  "cancelWait"
] as const
/** Later versions gave opcode 0 to the magic number with which their connections begin. */
const newOps = [undefined, ...oldOps, "ping", "queuePush", "queuePop", "queueLen", "listKeys", "barrier"] as const
const magic = 0x3c85f7ce

/** Whether a torch client's first byte can be this one. */
export const beginsRequest = (byte: number): boolean => byte < oldOps.length

/** Yields the number of bytes that it needs next, and is resumed with them. */
type Reading<A> = Generator<number, A, Buffer>

export interface Parser {
  /** Call it once `next` has run out of requests. */
  readonly push: (chunk: Buffer) => void
  /** The next whole request, if there is one. After a refusal the parser is of no use. */
  readonly next: () => Request | Refusal | undefined
  /** The memory that the unfinished request takes. */
  readonly held: () => number
}

/** Makes a parser for one connection. It refuses a length when it reads it, and takes memory only as bytes arrive. */
export const requestParser = (): Parser => {
  let ops: ReadonlyArray<Request["op"] | undefined> | undefined
  let fieldBytes = 0

  const within = (size: Buffer, most: number, what: string) => {
    const value = size.readBigUInt64LE()
    if (value > most) throw new Refusal(`${what} is ${value}, and the limit is ${most}`)
    return Number(value)
  }
  function* readKey(size?: Buffer): Reading<string> {
    const bytes = yield within(size ?? (yield 8), limits.keyBytes, "a key's length")
    fieldBytes += bytes.length + overheadBytes
    return bytes.toString("latin1")
  }
  function* readValue(): Reading<Buffer> {
    const bytes = yield within(yield 8, ops === oldOps ? limits.oldValueBytes : limits.valueBytes, "a value's length")
    fieldBytes += bytes.length + overheadBytes
    // A view, or a copy from Node's pool, would keep more than the value alive.
    return Buffer.from(new Uint8Array(bytes).buffer)
  }
  function* readEntry(): Reading<readonly [string, Buffer]> {
    return [yield* readKey(), yield* readValue()]
  }
  function* readList<A>(readItem: () => Reading<A>): Reading<Array<A>> {
    const count = within(yield 8, limits.keysPerRequest, "the number of keys in a request")
    const items: Array<A> = []
    while (items.length < count) items.push(yield* readItem())
    return items
  }

  function* readRequest(): Reading<Request> {
    let opcode = (yield 1).readUInt8()
    if (ops === undefined && opcode === 0) {
      const word = yield 4
      // Torch 2.1 has begun a `set`, since no key is as long as the magic number.
      if (word.readUInt32LE() !== magic) {
        ops = oldOps
        within(Buffer.concat([word], 8), limits.keyBytes, "a key's length")
        return { op: "set", key: yield* readKey(Buffer.concat([word, yield 4])), value: yield* readValue() }
      }
      ops = newOps
      opcode = (yield 1).readUInt8()
    }
    ops ??= oldOps
    const op = ops[opcode]
    switch (op) {
      case undefined:
        throw new Refusal(`the opcode ${opcode} is not known`)
      case "numKeys":
      case "listKeys":
      case "cancelWait":
        return { op }
      case "get":
      case "deleteKey":
      case "queuePop":
      case "queueLen":
        return { op, key: yield* readKey() }
      case "set":
      case "append":
      case "queuePush":
        return { op, key: yield* readKey(), value: yield* readValue() }
      case "add":
      case "barrier":
        return { op, key: yield* readKey(), amount: (yield 8).readBigInt64LE() }
      case "compareSet":
        return { op, key: yield* readKey(), expected: yield* readValue(), value: yield* readValue() }
      case "check":
      case "wait":
      case "multiGet":
        return { op, keys: yield* readList(readKey) }
      case "multiSet":
        return { op, entries: yield* readList(readEntry) }
      case "ping":
        return { op, nonce: Buffer.from(yield 4) }
    }
  }

  let reading = readRequest()
  let step = reading.next()
  let chunk: Buffer = Buffer.alloc(0)
  let at = 0
  // The start of a field that spans chunks. It doubles as it grows, so that a field costs time in proportion to its size.
  let partial = Buffer.alloc(0)
  let filled = 0

  const take = (size: number): Buffer | undefined => {
    const bytes = chunk.subarray(at, at + size - filled)
    at += bytes.length
    if (bytes.length === size) return bytes
    if (filled + bytes.length > partial.length) {
      partial = Buffer.concat([partial], Math.min(size, 2 * (filled + bytes.length)))
    }
    filled += bytes.copy(partial, filled)
    if (filled < size) return undefined
    const whole = partial
    partial = Buffer.alloc(0)
    filled = 0
    return whole
  }

  return {
    push: (bytes) => {
      chunk = bytes
      at = 0
    },
    held: () => fieldBytes + partial.length,
    next: () => {
      try {
        while (!step.done) {
          const bytes = take(step.value)
          if (bytes === undefined) return undefined
          step = reading.next(bytes)
        }
      } catch (error) {
        if (error instanceof Refusal) return error
        throw error
      }
      const request = step.value
      fieldBytes = 0
      reading = readRequest()
      step = reading.next()
      return request
    }
  }
}
