import { randomUUID } from "node:crypto"
import { Effect, Redacted, Schema } from "effect"
import { Collective, EtcdRendezvous, HostedRendezvous, launch, Recovery } from "effect-regroup"
import { expect, it } from "vitest"
import { BadBatch } from "../../src/programs/testing/conformance/workers.js"
import { startEtcd } from "../support/etcd.js"
import { reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"
import { arraysWorker } from "./arrays.js"

/** Two nodes of two fiber ranks each, which meet on loopback. */
const onTwoNodes = async (worker, options) => {
  const meeting = {
    jobId: randomUUID(),
    nodes: 2,
    endpoint: { host: "127.0.0.1", port: await reservePort() },
    secret: Redacted.make(randomUUID())
  }
  const node = (nodeRank: number) =>
    Effect.merge(
      launch(worker, { ...options, worldSize: 2, rendezvous: HostedRendezvous.layer({ ...meeting, nodeRank }) })
    )
  return Effect.runPromise(Effect.all([node(0), node(1)], { concurrency: 2 }))
}

const badBatch = new BadBatch({ batch: 7n, at: new Date(5) })

it("gives every node all the results intact, after a recovery in place", async () => {
  const worker = Effect.gen(function* () {
    const [group, { survived }] = yield* Effect.all([Collective, Recovery])
    yield* group.barrier
    if (group.attempt === 0 && group.rank === 3) return yield* badBatch
    return { survived, sum: BigInt(yield* group.allReduce(group.rank)) }
  })
  const results = [true, true, true, false].map((survived) => ({ survived, sum: 6n }))
  expect(await onTwoNodes(worker, { restart: 1, recovery: "in-place" })).toEqual([results, results])
})

it("carries large arrays between nodes", async () => {
  expect(await onTwoNodes(arraysWorker, {})).toEqual(Array(2).fill([[], [], [], []]))
})

it("types another node's failure if, and only if, there is a Schema for it", async () => {
  const worker = Effect.flatMap(Collective, ({ rank }) => (rank === 3 ? badBatch : Effect.never))
  for (const failure of await onTwoNodes(worker, { error: BadBatch, success: Schema.Void })) {
    expect(failure).toMatchObject({ ranks: [3], expected: true, error: { batch: 7n } })
    expect(failure.error).toBeInstanceOf(BadBatch)
  }
  for (const failure of await onTwoNodes(worker, {})) expect(failure).toMatchObject({ ranks: [3], expected: false })
})

it.skipIf(lacks("etcd"))("restarts a job whose nodes meet at etcd", async () => {
  const { members } = await startEtcd()
  const rendezvous = () =>
    EtcdRendezvous.layer({ jobId: "job", nodes: 2, endpoints: members.map(({ host, port }) => ({ host, port })) })
  const worker = Effect.flatMap(Collective, (group) =>
    group.attempt === 0 && group.rank === 3 ? badBatch : group.allReduce(group.attempt)
  )
  const node = () => launch(worker, { worldSize: 2, restart: 1, success: Schema.Number, rendezvous: rendezvous() })
  expect(await Effect.runPromise(Effect.all([node(), node()], { concurrency: 2 }))).toEqual(Array(2).fill([4, 4, 4, 4]))
})
