import { hostname } from "node:os"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { Effect } from "effect"
import { describe, expect, it } from "vitest"
import { keysOf } from "../../src/layers/rendezvous/cluster/records.js"
import { etcdStore } from "../../src/layers/rendezvous/store/etcd.js"
import { certificates, isServing, startEtcd } from "../support/etcd.js"
import { isAlive, until } from "../support/job.js"
import { byRank, exitCodes, nodes } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

const onEtcd = (endpoint: string, ...flags: Array<string>) =>
  nodes(["--rdzv-backend", "etcd", "--rdzv-endpoint", endpoint, "--rdzv-id", "a/job", ...flags])

describe.skipIf(lacks("etcd"))("a job on etcd", () => {
  it("outlives its first node, keeps its budget, and leaves its id free", async () => {
    const { endpoint } = await startEtcd()
    const job = onEtcd(
      endpoint,
      "--nnodes",
      "1:3",
      "--max-restarts",
      "2",
      "--node-timeout",
      "10m",
      "--rdzv-conf",
      "last_call_timeout=600"
    )
    const [a, b, c] = await byRank([job.agent(), job.agent(), job.agent()], 0)
    job.touch("fail.0.1")
    await byRank([a, b, c], 1)
    a.child.kill("SIGKILL")
    expect(await b.up(2)).toMatchObject({ rank: 1, world: 2, restarts: 2 })
    expect(await c.up(2)).toMatchObject({ rank: 0 })

    // This node has seen neither failure, and must still find the budget spent.
    const late = job.agent()
    await byRank([b, c, late], 3)
    b.child.kill("SIGTERM")
    await late.up(4)
    c.child.kill("SIGTERM")
    expect(await late.up(5)).toMatchObject({ rank: 0, world: 1, restarts: 2 })
    job.touch("fail.5.0")
    expect(await exitCodes([b, c, late])).toEqual([143, 143, 1])
    expect(b.story()).toEqual(["0 WorkerExitedError", "1 NodeLostError", "2 resized", "3 resized"])
    expect(b.result().attempts[1].failure).toMatchObject({ ranks: [0], node: `${hostname()} (pid ${a.pid})` })
    expect(late.story()).toEqual(["3 resized", "4 resized", "5 WorkerExitedError"])

    job.touch("finish")
    const next = job.agent(["--nnodes", "1", "--rdzv-backend", "etcd-v2"])
    expect(await exitCodes([next])).toEqual([0])
    expect(next.story()).toEqual(["0 succeeded"])
  })

  it("rides out an outage longer than the node timeout, and loses a frozen leader, which joins again", async () => {
    const { endpoint, members } = await startEtcd()
    const conf = ["--rdzv-conf", "last_call_timeout=600,store_timeout=600"]
    const job = onEtcd(endpoint, "--nnodes", "1:2", "--max-restarts", "1", "--node-timeout", "3", ...conf)
    const [a, b] = await byRank([job.agent(), job.agent()], 0)
    const { pid } = await a.up(0)
    for (const member of members) {
      member.running.child.kill("SIGKILL")
      await sleep(4000)
      member.start()
      await isServing(member)
    }
    expect(isAlive(pid)).toBe(true)
    expect(b.story()).toEqual(["0 null"])

    a.child.kill("SIGSTOP")
    expect(await b.up(1)).toMatchObject({ rank: 0, world: 1 })
    a.child.kill("SIGCONT")
    expect(await a.up(2)).toMatchObject({ rank: 1, world: 2, restarts: 1 })
    expect(isAlive(pid)).toBe(false)
    job.touch("finish")
    expect(await exitCodes([a, b])).toEqual([0, 0])
    expect(a.story()).toEqual(["0 NodeLostError", "2 succeeded"])
    expect(a.result().attempts[0].failure).toEqual(b.result().attempts[0].failure)
    expect(a.result().attempts[0].failure).toMatchObject({
      ranks: [0],
      reason: expect.stringMatching(/3 s.*--node-timeout/)
    })
  })

  it("frees the id of a job that was killed outright, and refuses a live job of another version", async () => {
    const { endpoint, members } = await startEtcd()
    const job = onEtcd(endpoint, "--node-timeout", "3", "--rdzv-conf", "store_timeout=4")
    const killed = job.agent()
    await killed.up(0)
    killed.child.kill("SIGKILL")
    await killed.finished
    job.touch("finish")
    expect(await exitCodes([job.agent()])).toEqual([0])

    const keys = keysOf("/regroup", "a/job")
    await Effect.gen(function* () {
      const store = yield* etcdStore({ endpoints: members.map(({ host, port }) => ({ host, port })) })
      yield* store.put(keys.job, JSON.stringify({ version: 99, instance: "later" }))
      yield* store.put(keys.coordinator("later"), "someone")
    }).pipe(Effect.retry({ times: 5 }), Effect.scoped, Effect.runPromise)
    expect((await job.agent().finished).stderr).toMatch(/protocol version 1, and the job 99/)
  })

  it("uses TLS, and ends within store_timeout once etcd is gone for good", async () => {
    const tls = certificates()
    const { endpoint, members } = await startEtcd({ tls })
    const files = `cacert=${join(tls, "ca.pem")},cert=${join(tls, "node.pem")},key=${join(tls, "node.key")}`
    const job = onEtcd(endpoint, "--node-timeout", "3", "--rdzv-conf", `${files},store_timeout=4`)
    const agent = job.agent()
    const { pid } = await agent.up(0)
    members[0]?.running.child.kill("SIGKILL")
    expect(await agent.finished).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/StoreLostError.*for 4 s.*store_timeout/s)
    })
    await until("the worker's end", () => !isAlive(pid))

    const unreadable = await job.agent(["--rdzv-conf", "cacert=absent.pem"]).finished
    expect(unreadable).toMatchObject({ code: 2, stderr: expect.stringMatching(/cacert in --rdzv-conf cannot be read/) })
  })
})
