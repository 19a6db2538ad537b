import { once } from "node:events"
import { connect } from "node:net"
import { it } from "@effect/vitest"
import * as Effect from "effect/Effect"
import { expect, onTestFinished } from "vitest"
import { freePort } from "../../src/layers/rendezvous/network/freePort.js"
import { tcpNetwork } from "../../src/layers/rendezvous/tcpNetwork.js"
import type { Request } from "../../src/layers/rendezvous/torch-store/parser.js"
import { serveTorchStore } from "../../src/layers/rendezvous/torch-store/server.js"
import { until } from "../support/job.js"
import { blob, encode, greeting, hex, int64 } from "./wire.js"

const host = "127.0.0.1"

const dial = (port: number, ...requests: ReadonlyArray<Request>) => {
  const socket = connect(port, host).on("error", () => {})
  onTestFinished(() => void socket.destroy())
  const chunks: Array<Buffer> = []
  socket.on("data", (chunk: Buffer) => chunks.push(chunk))
  const send = (...more: ReadonlyArray<Request>) => socket.write(Buffer.concat(more.map((each) => encode(each))))
  socket.write(greeting)
  send(...requests)
  const hears = (expected: Buffer) =>
    Effect.promise(async () => {
      await until("an answer", () => chunks.reduce((sum, { length }) => sum + length, 0) >= expected.length)
      expect(Buffer.concat(chunks.splice(0)).equals(expected)).toBe(true)
    })
  return { socket, send, hears, closed: Effect.promise(() => until("the connection's end", () => socket.closed)) }
}

const quiet = { worldSize: 1, onRefusal: () => {} }
const count: Request = { op: "numKeys" }
const set: Request = { op: "set", key: "k", value: Buffer.from("v") }

it.scopedLive("closes only the connection that is over a limit, and says why", () =>
  Effect.gen(function* () {
    const [port, reasons] = [yield* freePort, [] as Array<string>]
    yield* serveTorchStore({ host, port }, { worldSize: 1, onRefusal: (reason) => void reasons.push(reason) })
    const [sound, greedy, stranger] = [dial(port), dial(port, set), dial(port)]
    greedy.socket.write(Buffer.concat([hex("01"), blob("k"), int64(2 ** 40)]))
    stranger.socket.write("GET / HTTP/1.1\r\n\r\n")
    yield* Effect.all([greedy.closed, stranger.closed])
    expect(reasons).toEqual(["a value's length is 1099511627776, and the limit is 8388608"])
    sound.send({ op: "get", key: "k" })
    yield* sound.hears(blob("v"))
  })
)

it.scopedLive("holds back the requests of a client that does not read, and answers all once it does", () =>
  Effect.gen(function* () {
    const port = yield* freePort
    yield* serveTorchStore({ host, port }, quiet)
    const value = Buffer.alloc(1 << 20, 7)
    const gets = Array<Request>(64).fill({ op: "get", key: "big" })
    const slow = dial(port, { op: "set", key: "big", value }, ...gets, set)
    slow.socket.pause()
    const other = dial(port, { op: "wait", keys: ["big"] })
    yield* other.hears(hex("00"))
    other.send(count)
    yield* other.hears(int64(1))
    slow.socket.resume()
    yield* slow.hears(Buffer.concat(gets.map(() => blob(value))))
    other.send({ op: "wait", keys: ["k"] })
    yield* other.hears(hex("00"))
  })
)

it.scopedLive("on the agents' port, an early rank waits for the next store, and a dead one leaves nothing in it", () =>
  Effect.gen(function* () {
    const network = tcpNetwork(host)
    const { port, serveTorchStore: serve = () => Effect.die("no store") } = yield* network.listen(0, "secret")
    const last = yield* Effect.gen(function* () {
      yield* serve(quiet)
      const client = dial(port, set, count)
      yield* client.hears(int64(1))
      return client
    }).pipe(Effect.scoped)
    yield* last.closed

    const [dead, early] = [dial(port, set), dial(port, count)]
    yield* Effect.promise(() => once(dead.socket.end(), "close"))
    yield* network.dial({ host, port }, "secret")
    yield* serve(quiet)
    yield* early.hears(int64(0))
    early.send(count)
    yield* early.hears(int64(0))
    expect((yield* Effect.flip(network.dial({ host, port }, "another"))).kind).toBe("denied")
  })
)
