import type { Request } from "../../src/layers/rendezvous/torch-store/parser.js"

/* A client's side of the protocol, written apart from the parser. */

const opcodes: Record<Request["op"], number> = {
  set: 1,
  compareSet: 2,
  get: 3,
  add: 4,
  check: 5,
  wait: 6,
  numKeys: 7,
  deleteKey: 8,
  append: 9,
  multiGet: 10,
  multiSet: 11,
  cancelWait: 12,
  ping: 13,
  queuePush: 14,
  queuePop: 15,
  queueLen: 16,
  listKeys: 17,
  barrier: 18
}

export const hex = (text: string) => Buffer.from(text.replaceAll(" ", ""), "hex")
export const greeting = hex("00 cef7853c")
export const isInOldTorch = ({ op }: Request) => opcodes[op] <= 12

export const int64 = (value: number | bigint) => Buffer.from(BigInt64Array.of(BigInt(value)).buffer)

export const blob = (value: string | Buffer) =>
  Buffer.concat([int64(value.length), typeof value === "string" ? Buffer.from(value, "latin1") : value])

export const encode = (request: Request, old = false) =>
  Buffer.concat([
    Buffer.of(opcodes[request.op] - (old ? 1 : 0)),
    ...("key" in request ? [blob(request.key)] : []),
    ...("expected" in request ? [blob(request.expected)] : []),
    ...("value" in request ? [blob(request.value)] : []),
    ...("amount" in request ? [int64(request.amount)] : []),
    ...("nonce" in request ? [request.nonce] : []),
    ...("keys" in request ? [int64(request.keys.length), ...request.keys.map(blob)] : []),
    ...("entries" in request ? [int64(request.entries.length), ...request.entries.flat().map(blob)] : [])
  ])
