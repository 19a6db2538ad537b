import * as fc from "effect/FastCheck"
import { describe, expect, it } from "vitest"
import { limits, Refusal } from "../../src/layers/rendezvous/torch-store/limits.js"
import { type Request, requestParser } from "../../src/layers/rendezvous/torch-store/parser.js"
import { makeTable, type Table } from "../../src/layers/rendezvous/torch-store/table.js"
import { blob, encode, greeting, hex, int64, isInOldTorch } from "./wire.js"

const seeded = { seed: 29500, numRuns: 300 }
const cuts = fc.array(fc.integer({ min: 1, max: 40 }), { minLength: 1 })
const bytes = (size: { minLength?: number; maxLength: number }) => fc.uint8Array(size).map((each) => Buffer.from(each))
const key = fc.oneof(
  fc.constantFrom("a", "b", ""),
  bytes({ maxLength: 6 }).map((each) => each.toString("latin1"))
)
const value = fc.oneof(bytes({ maxLength: 50 }), fc.constant(Buffer.from("7")))
const request: fc.Arbitrary<Request> = fc.oneof(
  fc.record({ op: fc.constantFrom("numKeys", "listKeys", "cancelWait") }),
  fc.record({ op: fc.constantFrom("get", "deleteKey", "queuePop", "queueLen"), key }),
  fc.record({ op: fc.constantFrom("set", "append", "queuePush"), key, value }),
  fc.record({ op: fc.constantFrom("add", "barrier"), key, amount: fc.bigIntN(64) }),
  fc.record({ op: fc.constant("compareSet"), key, expected: value, value }),
  fc.record({ op: fc.constantFrom("check", "wait", "multiGet"), keys: fc.array(key) }),
  fc.record({ op: fc.constant("multiSet"), entries: fc.array(fc.tuple(key, value)) }),
  fc.record({ op: fc.constant("ping"), nonce: bytes({ minLength: 4, maxLength: 4 }) })
)

/** Feeds the bytes in pieces of these sizes, and spoils each piece afterwards. */
const parse = (all: Buffer, sizes: Array<number> = [all.length]) => {
  const parser = requestParser()
  const requests: Array<Request> = []
  for (let at = 0, piece = 0; at < all.length; piece++) {
    const chunk = Buffer.from(all.subarray(at, at + (sizes[piece % sizes.length] ?? 1)))
    at += chunk.length
    parser.push(chunk)
    for (let next = parser.next(); next !== undefined; next = parser.next()) {
      if (next instanceof Refusal) return { requests, refusal: next.reason }
      requests.push(next)
    }
    chunk.fill(0)
  }
  return { requests }
}

const stream = (requests: ReadonlyArray<Request>, old = false) =>
  Buffer.concat([...(old ? [] : [greeting]), ...requests.map((each) => encode(each, old))])

describe("the parser", () => {
  it("gives back the requests of old and new torch, however the bytes are cut", () => {
    fc.assert(
      fc.property(fc.array(request), fc.boolean(), cuts, (any, old, sizes) => {
        const requests = old ? any.filter(isInOldTorch) : any
        expect(parse(stream(requests, old), sizes)).toEqual({ requests })
      }),
      seeded
    )
  })

  it("reads damaged bytes alike however they are cut, and the store takes whatever comes of them", () => {
    const damage = fc.array(fc.tuple(fc.nat(), fc.nat(255)), { minLength: 1, maxLength: 4 })
    const damaged = fc.tuple(fc.array(request), damage).map(([requests, changes]) => {
      const all = stream(requests)
      for (const [at, byte] of changes) all[at % all.length] = byte
      return all
    })
    fc.assert(
      fc.property(fc.oneof(damaged, bytes({ maxLength: 200 })), cuts, (all, sizes) => {
        const whole = parse(all)
        expect(parse(all, sizes)).toEqual(whole)
        const client = makeTable().connect(() => {})
        for (const each of whole.requests) expect(client.handle(each)?.reason ?? "a number").toContain("a number")
      }),
      { ...seeded, numRuns: 1000 }
    )
  })

  it.each([
    ["a key", [greeting, hex("03")], limits.keyBytes],
    ["a value", [greeting, hex("01"), blob("k")], limits.valueBytes],
    ["a list of keys", [greeting, hex("06")], limits.keysPerRequest],
    ["a list of pairs", [greeting, hex("0b")], limits.keysPerRequest],
    ["the first key of torch 2.1", [hex("00")], limits.keyBytes],
    ["a value of torch 2.1", [hex("00"), blob("k")], limits.oldValueBytes]
  ])("refuses %s over its limit from the length alone", (_, head, limit) => {
    const refusal = (length: number) => parse(Buffer.concat([...head, int64(length)])).refusal
    expect(refusal(limit)).toBeUndefined()
    expect(refusal(limit + 1)).toContain(`is ${limit + 1}, and the limit is ${limit}`)
    expect(refusal(-1)).toContain(`the limit is ${limit}`)
  })

  it("refuses an unknown opcode, and a wrong magic number", () => {
    expect(parse(hex("00 cef7853c 13")).refusal).toBe("the opcode 19 is not known")
    expect(parse(hex("0c")).refusal).toBe("the opcode 12 is not known")
    expect(parse(hex("00 cff7853c")).refusal).toContain("limit")
  })

  it("takes memory as a value arrives, in few steps, and not when it is announced", () => {
    const parser = requestParser()
    const feed = (chunk: Buffer) => {
      parser.push(chunk)
      return parser.next()
    }
    feed(Buffer.concat([greeting, hex("01"), blob("k"), int64(limits.valueBytes)]))
    expect(parser.held()).toBeLessThan(1000)
    const piece = Buffer.alloc(1024, 5)
    const sizes = new Set<number>()
    for (let sent = piece.length; sent < limits.valueBytes; sent += piece.length) {
      feed(piece)
      sizes.add(parser.held())
    }
    expect(sizes.size).toBeLessThan(20)
    const last = feed(piece)
    expect(last && "value" in last && last.value.equals(Buffer.alloc(limits.valueBytes, 5))).toBe(true)
    expect(parser.held()).toBe(0)
  })
})

describe("the store", () => {
  const join = (table: Table) => {
    const sent: Array<Buffer> = []
    const client = table.connect((answer) => void sent.push(answer))
    return { ...client, heard: () => Buffer.concat(sent.splice(0)).toString("hex") }
  }
  const one = Buffer.from("1")

  it("ends a wait when its last key has appeared, and never after it was cancelled", () => {
    const table = makeTable()
    const [patient, hasty, writer] = [join(table), join(table), join(table)]
    for (const client of [patient, hasty]) client.handle({ op: "wait", keys: ["a", "b", "a"] })
    writer.handle({ op: "set", key: "a", value: one })
    writer.handle({ op: "deleteKey", key: "a" })
    hasty.handle({ op: "cancelWait" })
    expect([patient.heard(), hasty.heard()]).toEqual(["", "01"])
    writer.handle({ op: "add", key: "b", amount: 0n })
    expect([patient.heard(), hasty.heard()]).toEqual(["00", ""])
  })

  it("wakes one waiter for an item of a queue, and all at a barrier's last arrival", () => {
    const table = makeTable()
    const clients = [join(table), join(table), join(table)] as const
    const heard = () => clients.map((client) => client.heard())
    for (const client of clients) client.handle({ op: "wait", keys: ["q"] })
    clients[0].leave()
    join(table).handle({ op: "queuePush", key: "q", value: one })
    expect(heard()).toEqual(["", "00", ""])
    for (const client of clients.slice(0, 2)) client.handle({ op: "barrier", key: "b", amount: 3n })
    expect(heard()).toEqual(["", "", ""])
    clients[2].handle({ op: "barrier", key: "b", amount: 3n })
    expect(heard()).toEqual(["00", "00", "00"])
  })

  it("is full at its limit, and has all its room again once everything is taken out", () => {
    const room = 100_000
    const fits = (table: Table, size: number) =>
      join(table).handle({ op: "set", key: "the probe", value: Buffer.alloc(size) }) === undefined
    const most = room - 2 * 256 - "the probe".length
    fc.assert(
      fc.property(fc.array(fc.tuple(fc.boolean(), request), { maxLength: 40 }), (steps) => {
        const table = makeTable(room)
        const [a, b] = [join(table), join(table)]
        for (const [first, each] of steps) (first ? a : b).handle(each)
        for (const client of [a, b]) client.leave()
        for (const [, each] of steps) {
          for (const key of "entries" in each ? each.entries.map(([key]) => key) : "key" in each ? [each.key] : []) {
            for (const op of ["deleteKey", "queuePop"] as const) a.handle({ op, key })
          }
        }
        expect([fits(table, most + 1), fits(table, most)]).toEqual([false, true])
      }),
      seeded
    )
  })
})
