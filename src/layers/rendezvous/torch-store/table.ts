import { limits, overheadBytes, Refusal } from "./limits.js"
import type { Request } from "./parser.js"

/* What PyTorch's store holds, and how it answers. It knows nothing of sockets. */

interface Client {
  /** Carries a request out. Its answer, if it has one, is sent at once or when its wait ends. */
  readonly handle: (request: Request) => Refusal | undefined
  readonly leave: () => void
}

export interface Table {
  /** What is passed to `send` is never changed afterwards, so it need not be copied. */
  readonly connect: (send: (bytes: Buffer) => void) => Client
}

/** A value is the start of its buffer. The rest is room for `append`. */
interface Value {
  readonly buffer: Buffer
  readonly length: number
}

/** The items are numbered, since taking the first from a long array moves all the others. */
interface Queue {
  readonly items: Map<number, Buffer>
  first: number
}

interface Waiter {
  readonly missing: Set<string>
  readonly send: (bytes: Buffer) => void
}

const empty = Buffer.alloc(0)
const [ready, notReady, cancelled] = [Buffer.of(0), Buffer.of(1), Buffer.of(1)]

const int64 = (value: bigint | number): Buffer => {
  const bytes = Buffer.allocUnsafe(8)
  bytes.writeBigInt64LE(BigInt(value))
  return bytes
}

/** As C's `stoll` reads it: `" 12abc"` is 12. */
const numberIn = (bytes: Buffer): bigint => {
  const digits = /^[ \t-\r]*([+-]?\d+)/.exec(bytes.toString("latin1", 0, 256))?.[1]
  const value = digits === undefined ? undefined : BigInt(digits)
  if (value === undefined || value !== BigInt.asIntN(64, value))
    throw new Refusal("it added to a value that is not a number")
  return value
}

const costOf = ({ length }: { readonly length: number }) => length + overheadBytes

export const makeTable = (maxBytes: number = limits.storeBytes): Table => {
  const values = new Map<string, Value>()
  const queues = new Map<string, Queue>()
  const waiters = new Map<string, Set<Waiter>>()
  let used = 0

  const charge = (bytes: number) => {
    if (used + bytes > maxBytes) throw new Refusal(`the store would hold more than its limit of ${maxBytes} bytes`)
    used += bytes
  }
  const read = (key: string) => {
    const value = values.get(key)
    return value?.buffer.subarray(0, value.length)
  }
  const has = (key: string) => values.has(key) || queues.has(key)

  const stopWaitingFor = (waiter: Waiter, key: string) => {
    const others = waiters.get(key)
    others?.delete(waiter)
    if (others?.size === 0) waiters.delete(key)
    waiter.missing.delete(key)
    used -= costOf(key)
  }
  const wake = (key: string, who: "all" | "first" = "all") => {
    for (const waiter of waiters.get(key) ?? []) {
      stopWaitingFor(waiter, key)
      if (waiter.missing.size === 0) waiter.send(ready)
      if (who === "first") return
    }
  }

  const put = (key: string, buffer: Buffer, length = buffer.length) => {
    const before = values.get(key)
    charge(costOf(buffer) + (before === undefined ? costOf(key) : -costOf(before.buffer)))
    values.set(key, { buffer, length })
  }
  const set = (key: string, value: Buffer) => {
    put(key, value)
    wake(key)
  }
  const append = (key: string, more: Buffer) => {
    const before = values.get(key)
    if (before === undefined) return set(key, more)
    const length = before.length + more.length
    const buffer = length <= before.buffer.length ? before.buffer : Buffer.alloc(Math.ceil(1.25 * length))
    if (buffer !== before.buffer) before.buffer.copy(buffer)
    more.copy(buffer, before.length)
    put(key, buffer, length)
  }
  const add = (key: string, amount: bigint) => {
    const before = read(key)
    const total = BigInt.asIntN(64, amount + (before === undefined ? 0n : numberIn(before)))
    const text = `${total}`
    put(key, Buffer.alloc(text.length, text))
    return total
  }
  const remove = (key: string) => {
    const before = values.get(key)
    if (before !== undefined) used -= costOf(key) + costOf(before.buffer)
    return values.delete(key)
  }

  const push = (key: string, item: Buffer) => {
    charge(costOf(item) + (queues.has(key) ? 0 : costOf(key)))
    const queue = queues.get(key) ?? { items: new Map(), first: 0 }
    queues.set(key, queue)
    queue.items.set(queue.first + queue.items.size, item)
    wake(key, "first")
  }
  const pop = (key: string) => {
    const queue = queues.get(key)
    const item = queue?.items.get(queue.first)
    if (queue === undefined || item === undefined) return undefined
    queue.items.delete(queue.first++)
    if (queue.items.size === 0) queues.delete(key)
    used -= costOf(item) + (queues.has(key) ? 0 : costOf(key))
    return item
  }
  const lengthOf = (key: string) => int64(queues.get(key)?.items.size ?? 0)

  const connect: Table["connect"] = (send) => {
    const waiter: Waiter = { missing: new Set(), send }
    /** A list of keys is the one answer that is a large copy. It counts until the client asks again, having read it. */
    let listed = 0

    const sendValue = (value: Buffer = empty) => {
      send(int64(value.length))
      send(value)
    }
    const cancel = () => {
      for (const key of waiter.missing) stopWaitingFor(waiter, key)
    }
    const waitFor = (keys: ReadonlyArray<string>) => {
      cancel()
      if (keys.length === 0) return send(ready)
      for (const key of new Set(keys)) {
        charge(costOf(key))
        waiter.missing.add(key)
        waiters.set(key, (waiters.get(key) ?? new Set<Waiter>()).add(waiter))
      }
    }
    const forgetList = () => {
      used -= listed
      listed = 0
    }
    const list = () => {
      let size = 0
      for (const key of values.keys()) size += 8 + key.length
      charge(size)
      listed = size
      const bytes = Buffer.alloc(size)
      let at = 0
      for (const key of values.keys()) {
        at = bytes.writeBigUInt64LE(BigInt(key.length), at)
        at += bytes.write(key, at, "latin1")
      }
      send(int64(values.size))
      send(bytes)
    }

    const carryOut = (request: Request) => {
      switch (request.op) {
        case "ping":
          return send(request.nonce)
        case "set":
          return set(request.key, request.value)
        case "multiSet":
          for (const [key, value] of request.entries) set(key, value)
          return
        case "append":
          return append(request.key, request.value)
        case "compareSet": {
          const { expected, key, value } = request
          const current = read(key)
          // For a missing key, torch answers with the expected value.
          if (!expected.equals(current ?? empty)) return sendValue(current ?? expected)
          set(key, value)
          return sendValue(value)
        }
        case "add":
          send(int64(add(request.key, request.amount)))
          return wake(request.key)
        case "get":
          return sendValue(read(request.key))
        case "multiGet":
          for (const key of request.keys) sendValue(read(key))
          return
        case "deleteKey":
          return send(int64(remove(request.key) ? 1 : 0))
        case "numKeys":
          return send(int64(values.size))
        case "listKeys":
          return list()
        case "check":
          return send(request.keys.every(has) ? ready : notReady)
        case "wait":
          return waitFor(request.keys.filter((key) => !has(key)))
        case "cancelWait":
          cancel()
          return send(cancelled)
        case "barrier":
          if (add(request.key, 1n) < request.amount) return waitFor([request.key])
          wake(request.key)
          return send(ready)
        case "queuePush":
          return push(request.key, request.value)
        case "queueLen":
          return send(lengthOf(request.key))
        case "queuePop": {
          send(lengthOf(request.key))
          const item = pop(request.key)
          return item && sendValue(item)
        }
        default:
          return request satisfies never
      }
    }

    return {
      handle: (request) => {
        forgetList()
        try {
          carryOut(request)
          return undefined
        } catch (error) {
          if (error instanceof Refusal) return error
          throw error
        }
      },
      leave: () => {
        cancel()
        forgetList()
      }
    }
  }
  return { connect }
}
