import { readFileSync } from "node:fs"
import { connect } from "node:net"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber, Mailbox, Redacted, Schedule, Schema, type Scope, Stream, TestClock } from "effect"
import { etcdStore } from "../../src/layers/rendezvous/store/etcd.js"
import { makeGateway } from "../../src/layers/rendezvous/store/gateway.js"
import { hostedStore, serveStore } from "../../src/layers/rendezvous/store/hosted.js"
import { makeMemoryStore } from "../../src/layers/rendezvous/store/memory.js"
import type { Change, Store, StoreError } from "../../src/layers/rendezvous/store/Store.js"
import { tcpNetwork } from "../../src/layers/rendezvous/tcpNetwork.js"
import { certificates, isServing, onLoopback, startEtcd } from "../support/etcd.js"
import { lacks } from "../support/tools.js"

const network = tcpNetwork("127.0.0.1")

const served = Effect.gen(function* () {
  const listener = yield* network.listen(0, "secret")
  yield* serveStore(yield* makeMemoryStore(100), listener)
  return { host: "127.0.0.1", port: listener.port }
})

const etcd = (options?: Parameters<typeof startEtcd>[0]) => Effect.promise(() => startEtcd(options))
const endpointsOf = ({ members }: Awaited<ReturnType<typeof startEtcd>>) =>
  members.map(({ host, port }) => ({ host, port }))

const stores: Record<string, Effect.Effect<Store, unknown, Scope.Scope>> = {
  memory: makeMemoryStore(100),
  hosted: Effect.flatMap(served, (endpoint) => hostedStore(network.dial(endpoint, "secret"))),
  etcd: Effect.flatMap(etcd(), (running) => etcdStore({ endpoints: endpointsOf(running) }))
}

const brief = (change: Change) =>
  change._tag === "Snapshot"
    ? `snapshot ${change.entries.map(({ key }) => key)}`
    : change._tag === "Put"
      ? `put ${change.entry.key}=${change.entry.value}`
      : `delete ${change.key}`

const follow = (store: Store, prefix: string) =>
  Effect.map(Mailbox.fromStream(Stream.map(store.watch(prefix), brief)), (changes) => changes.take)

const patiently = <A>(call: Effect.Effect<A, StoreError>) =>
  Effect.retry(call, { schedule: Schedule.spaced(50), while: ({ kind }) => kind === "unavailable" })

it.scoped("a store in memory does not count the time that its process was suspended against a lease", () =>
  Effect.gen(function* () {
    const clock = yield* Effect.clock
    let suspended = 0n
    const jumping = Object.create(clock, {
      unsafeCurrentTimeNanos: { value: () => clock.unsafeCurrentTimeNanos() + suspended }
    })
    const store = yield* Effect.withClock(makeMemoryStore(100), jumping)
    yield* store.put("/node", "", { lease: yield* store.grant(1000) })
    suspended = 60_000_000_000n
    yield* TestClock.adjust(700)
    expect(yield* store.list("/node")).toHaveLength(1)
    yield* TestClock.adjust(300)
    expect(yield* store.list("/node")).toEqual([])
  })
)

describe.each(Object.entries(stores))("the %s store", (name, open) => {
  const test = it.scopedLive.skipIf(name === "etcd" && lacks("etcd"))

  test("lets exactly one of many rivals compare and set", () =>
    Effect.gen(function* () {
      const store = yield* open
      const race = (ifRevision: number) =>
        Effect.forEach(["a", "b", "c", "d"], (value) => store.put("/k", `${value} é 🚀\n`, { ifRevision }), {
          concurrency: "unbounded"
        })
      const won = yield* race(0)
      expect(won.filter(Boolean)).toHaveLength(1)
      const [first] = yield* store.list("/k")
      expect(first?.value).toBe(`${"abcd"[won.indexOf(true)]} é 🚀\n`)
      expect((yield* race(first?.revision ?? 0)).filter(Boolean)).toHaveLength(1)
      const [second] = yield* store.list("/k")
      expect(second?.revision).toBeGreaterThan(first?.revision ?? 0)
      expect(second?.created).toBe(first?.created)
      expect(yield* store.put("/absent", "", { ifRevision: 7 })).toBe(false)
      expect(yield* store.list("/absent")).toEqual([])
    }))

  test("reports a prefix's changes in order, and ends keys with their lease", () =>
    Effect.gen(function* () {
      const store = yield* open
      yield* store.put("/job/old", "")
      const next = yield* follow(store, "/job/")
      expect(yield* next).toBe("snapshot /job/old")
      const lease = yield* store.grant(600_000)
      yield* store.put("/job0", "outside")
      yield* store.put("/job/a", "1", { lease })
      expect(yield* store.renew(lease)).toBe(true)
      yield* store.revoke(lease)
      expect([yield* next, yield* next]).toEqual(["put /job/a=1", "delete /job/a"])
      expect(yield* store.renew(lease)).toBe(false)
      expect(yield* store.put("/job/a", "2", { lease })).toBe(false)
      yield* store.revoke(lease)

      const brief = yield* Effect.repeat(
        Effect.flatMap(store.grant(1000), (lease) =>
          Effect.map(store.put("/job/b", "3", { lease }), (ok) => ok && lease)
        ),
        { until: (lease) => lease !== false }
      )
      expect([yield* next, yield* next]).toEqual(["put /job/b=3", "delete /job/b"])
      expect(yield* store.renew(`${brief}`)).toBe(false)
    }))
})

describe("the hosted store", () => {
  it.scopedLive("ends a client's leases with its connection", () =>
    Effect.gen(function* () {
      const client = hostedStore(network.dial(yield* served, "secret"))
      const next = yield* follow(yield* client, "/")
      yield* next
      yield* Effect.scoped(
        Effect.flatMap(client, (store) =>
          Effect.flatMap(store.grant(600_000), (lease) => store.put("/a", "", { lease }))
        )
      )
      expect([yield* next, yield* next]).toEqual(["put /a=", "delete /a"])
    })
  )

  it.scopedLive("serves nobody without the secret, and never sends it", () =>
    Effect.gen(function* () {
      const endpoint = yield* served
      const stranger = yield* hostedStore(network.dial(endpoint, "another"))
      expect(yield* Effect.flip(stranger.put("/a", ""))).toMatchObject({ kind: "denied" })

      const heard = (text: string) =>
        Effect.async<string>((resume) => {
          let all = ""
          const socket = connect(endpoint).on("error", () => {})
          socket.on("data", (chunk) => (all += chunk)).on("close", () => resume(Effect.succeed(all)))
          socket.write(text)
        })
      const put = JSON.stringify({ id: 1, call: { _tag: "put", key: "/a", value: "", conditions: {} } })
      expect(yield* heard(`${put}\n`)).toBe("")
      expect(yield* heard("x".repeat(100_000))).toBe("")
      const answer = yield* heard(`{"regroup":1,"nonce":"n","auth":true}\n{"proof":"wrong"}\n${put}\n`)
      expect(answer).toContain('{"proof":null}')
      expect(answer).not.toContain("secret")
      expect(yield* (yield* hostedStore(network.dial(endpoint, "secret"))).list("/")).toEqual([])
    })
  )
})

describe.skipIf(lacks("etcd"))("the etcd store", () => {
  it.scopedLive("moves on from a frozen member, and gives up that member's watches", () =>
    Effect.gen(function* () {
      const running = yield* etcd({ hosts: [onLoopback, onLoopback, onLoopback] })
      const store = yield* etcdStore({ endpoints: endpointsOf(running) })
      const lease = yield* patiently(store.grant(600_000))
      const watch = yield* Effect.fork(Effect.flip(Stream.runDrain(store.watch("/"))))
      yield* Effect.either(Effect.flatten(follow(store, "/")))
      running.members[0]?.running.child.kill("SIGSTOP")
      expect(yield* patiently(store.put("/a", "1", { lease }))).toBe(true)
      expect(yield* Fiber.join(watch)).toMatchObject({ kind: "unavailable" })
      expect(yield* yield* follow(store, "/")).toBe("snapshot /a")
    })
  )

  it.scopedLive("speaks mutual TLS, logs in, and logs in again after a restart", () =>
    Effect.gen(function* () {
      const folder = certificates()
      const running = yield* etcd({ tls: folder })
      const endpoints = endpointsOf(running)
      const [ca, cert, key] = ["ca.pem", "node.pem", "node.key"].map((name) => readFileSync(join(folder, name), "utf8"))
      const tls = { ca, cert, key }
      const refusal = (options: Partial<Parameters<typeof etcdStore>[0]>) =>
        Effect.flatMap(etcdStore({ endpoints, ...options }), (store) => Effect.flip(store.list("/")))
      expect(yield* refusal({ tls: { cert, key } })).toMatchObject({
        kind: "denied",
        reason: expect.stringMatching(/TLS failed.*cacert/)
      })
      expect((yield* refusal({ tls: { ca } })).reason).toMatch(/TLS/)
      expect((yield* refusal({})).reason).toMatch(/protocol=https/)

      const admin = yield* makeGateway({ endpoints, tls })
      yield* admin.call("auth/user/add", { name: "root", password: "right" }, Schema.Unknown)
      yield* admin.call("auth/user/grant", { user: "root", role: "root" }, Schema.Unknown)
      yield* admin.call("auth/enable", {}, Schema.Unknown)
      const as = (password: string) => ({ tls, credentials: { user: "root", password: Redacted.make(password) } })
      expect(yield* refusal({ tls })).toMatchObject({
        kind: "denied",
        reason: expect.stringMatching(/REGROUP_ETCD_PASSWORD/)
      })
      expect(yield* refusal(as("wrong"))).toMatchObject({ kind: "denied", reason: expect.stringMatching(/password/) })

      const store = yield* etcdStore({ endpoints, ...as("right") })
      const next = yield* follow(store, "/")
      yield* next
      yield* store.put("/a", "1", { lease: yield* store.grant(600_000) })
      expect(yield* next).toBe("put /a=1")
      for (const member of running.members) {
        member.running.child.kill("SIGKILL")
        yield* Effect.promise(() => member.running.finished.then(() => member.start() && isServing(member)))
      }
      expect(yield* patiently(store.list("/"))).toMatchObject([{ key: "/a" }])
    })
  )
})
