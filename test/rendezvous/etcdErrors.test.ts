import { createServer } from "node:http"
import type { AddressInfo } from "node:net"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Redacted, Schema } from "effect"
import { makeGateway } from "../../src/layers/rendezvous/store/gateway.js"
import { startEtcd } from "../support/etcd.js"
import { nodes } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

type Shape = (code: number, message: string) => object

/** How grpc-gateway words an error: its v1 serves etcd 3.4 and 3.5, and its v2 serves 3.6. */
const shapes: Record<string, { call: Shape; stream: Shape }> = {
  "3.4 and 3.5": {
    call: (code, message) => ({ error: message, message, code }),
    stream: (grpc_code, message) => ({ error: { grpc_code, http_code: 500, message, http_status: "Error" } })
  },
  "3.6": { call: (code, message) => ({ code, message }), stream: (code, message) => ({ error: { code, message } }) }
}

/** A gateway to a server that gives these answers in turn, and the paths and tokens that it was sent. */
const answering = Effect.fnUntraced(function* (...answers: Array<object>) {
  const asked: Array<string> = []
  const server = createServer((request, response) => {
    asked.push(`${request.url} ${request.headers.authorization ?? ""}`.trim())
    response.end(JSON.stringify(answers.shift()))
  })
  yield* Effect.acquireRelease(
    Effect.async((resume) => void server.listen(0, "127.0.0.1", () => resume(Effect.void))),
    () => Effect.sync(() => server.close())
  )
  const endpoints = [{ host: "127.0.0.1", port: (server.address() as AddressInfo).port }]
  const gateway = yield* makeGateway({ endpoints, credentials: { user: "root", password: Redacted.make("word") } })
  return { asked, gateway, put: gateway.call("kv/put", {}, Schema.Struct({ header: Schema.Object })) }
})

describe.each(Object.entries(shapes))("the errors of etcd %s", (_, { call, stream }) => {
  it.scopedLive.each([
    [16, "etcdserver: invalid auth token"],
    [3, "etcdserver: revision of auth store is old"]
  ] as const)("renew a token: %j", ([code, message]) =>
    Effect.gen(function* () {
      const { asked, put } = yield* answering({ token: "a" }, call(code, message), { token: "b" }, { header: {} })
      expect(yield* put).toEqual({ header: {} })
      expect(asked).toEqual(["/v3/auth/authenticate", "/v3/kv/put a", "/v3/auth/authenticate", "/v3/kv/put b"])
    })
  )

  it.scopedLive("name a wrong password at the first answer", () =>
    Effect.gen(function* () {
      const { put } = yield* answering(call(3, "etcdserver: authentication failed, invalid user ID or password"))
      expect(yield* Effect.flip(put)).toMatchObject({ kind: "denied", reason: expect.stringContaining("PASSWORD") })
    })
  )

  it.scopedLive.each([
    [8, "etcdserver: mvcc: database space exceeded", "readOnly"],
    [15, "etcdserver: corrupt cluster", "readOnly"],
    [3, "etcdserver: request is too large", "tooLarge"],
    [8, "grpc: received message larger than max (3000000 vs. 2097152)", "tooLarge"],
    [8, "etcdserver: too many requests", "unavailable"],
    [7, "etcdserver: permission denied", "denied"],
    [14, "etcdserver: no leader", "unavailable"]
  ] as const)("are told apart, in a call and in a stream: %j", ([code, message, kind]) =>
    Effect.gen(function* () {
      const { gateway, put } = yield* answering({ token: "a" }, call(code, message), stream(code, message))
      for (const asking of [put, Effect.flatten(gateway.stream("watch", {}, Schema.Struct({ result: Schema.Object })))])
        expect(yield* Effect.flip(asking)).toMatchObject({ kind, reason: expect.stringContaining(message) })
    })
  )

  it.scopedLive("tell a lease that has ended from a path that is not served", () =>
    Effect.gen(function* () {
      const { put } = yield* answering(
        { token: "a" },
        call(5, "etcdserver: requested lease not found"),
        call(5, "Not Found")
      )
      expect(yield* put).toBeUndefined()
      expect(yield* Effect.flip(put)).toMatchObject({ kind: "denied" })
    })
  )
})

it.skipIf(lacks("etcd"))("a full etcd, which still renews leases, ends the job at store_timeout", async () => {
  const { endpoint } = await startEtcd()
  const job = nodes(["--rdzv-backend=etcd", `--rdzv-endpoint=${endpoint}`, "--rdzv-id=job", "--max-restarts=1"])
  const agent = job.agent(["--node-timeout=3", "--rdzv-conf=store_timeout=4"])
  await agent.up(0)
  const body = JSON.stringify({ action: "ACTIVATE", alarm: "NOSPACE" })
  expect((await fetch(`http://${endpoint}/v3/maintenance/alarm`, { method: "POST", body })).ok).toBe(true)
  job.touch("fail.0.0")
  expect((await agent.finished).code).toBe(1)
  expect(agent.result().failure).toMatchObject({
    _tag: "StoreLostError",
    reason: expect.stringMatching(/for 4 s \(store_timeout\).*database space exceeded/)
  })
})
