import { describe, expect, it } from "@effect/vitest"
import { Duration, FastCheck as fc } from "effect"
import { advance, conclude, newJob } from "../../src/layers/rendezvous/cluster/membership.js"
import type { Job, Node, Offer } from "../../src/layers/rendezvous/cluster/records.js"
import { startupTimeout } from "../../src/layers/rendezvous/cluster/startupTimeout.js"

const jobOf = (minNodes: number, maxNodes: number) =>
  newJob("instance", "run", { minNodes, maxNodes, nodeTimeout: 10_000, storeTimeout: 30_000, restartPolicy: "" })

const node = (id: string, offer: Partial<Offer> | "none" = {}, more: Partial<Node> = {}): Node => ({
  id,
  host: id,
  pid: 1,
  address: `address of ${id}`,
  storeAddress: "10.0.0.1",
  listener: { port: 1, key: "" },
  arrived: id.charCodeAt(0),
  offer: offer === "none" ? offer : { serial: 1, size: 1, firstAttempt: 0, masterPort: 2, ...offer },
  ...more
})
const again = (id: string) => node(id, { serial: 2 })

const step = (job: Job, nodes: Array<Node>, unchangedFor = 0) =>
  advance(job, nodes, { now: 0, unchangedFor, lastCall: 3000 })
const formed = (job: Job, nodes: Array<Node>) => step(job, nodes, Number.POSITIVE_INFINITY) as Job
const order = (next: Job | number) => (typeof next === "number" ? next : next.members.map(({ id }) => id).join(""))
const verdict = { outcome: { _tag: "Resized", reason: "" }, restartAfter: Duration.zero } as const
const over = (job: Job, who: { dead?: Array<string>; leaving?: Array<string> } = {}) =>
  conclude(job, { round: job.round, verdict, dead: [], leaving: [], ...who }, 0) as Job

describe("membership", () => {
  const abc = [node("a"), node("b"), node("c")]
  const running = formed(jobOf(1, 3), abc)

  it("starts with the most nodes at once, and with the least after the last call", () => {
    expect(order(step(jobOf(2, 3), [node("a")], 1e9))).toBe(Number.POSITIVE_INFINITY)
    expect(order(step(jobOf(2, 3), abc.slice(1), 1000))).toBe(2000)
    expect(order(step(jobOf(2, 3), abc.slice(1), 3000))).toBe("bc")
    expect(order(step(jobOf(2, 3), [node("d"), ...abc]))).toBe("abc")
  })

  it("takes one verdict for a round", () => {
    expect(over(over(running))).toBeUndefined()
    expect(conclude(running, { round: 0, verdict, dead: [], leaving: [] }, 0)).toBeUndefined()
  })

  it("waits for a member until its workers are sure to be gone", () => {
    const back = [again("a"), again("b")]
    expect(order(step(over(running), [...back, node("c")], 1e9))).toBe(Number.POSITIVE_INFINITY)
    expect(order(step(over(running, { leaving: ["c"] }), [...back, node("c")], 1e9))).toBe(Number.POSITIVE_INFINITY)
    expect(order(step(over(running, { leaving: ["c"] }), back))).toBe("ab")
    expect(order(step(over(running, { dead: ["c"] }), [...back, node("c")]))).toBe("ab")
    expect(order(step(over(running), back))).toBe(10_000)
  })

  it("does not take a dead node's old offer for a new one", () => {
    const second = formed(over(running, { dead: ["c"] }), [again("a"), again("b"), node("c")])
    expect(order(formed(over(second), [node("a", { serial: 3 }), node("b", { serial: 3 }), node("c")]))).toBe("ab")
  })

  it("follows a rank table, and refuses one with a gap", () => {
    const table = [node("a", { firstRank: 3 }), node("b", { size: 0 }), node("c", { firstRank: 0, size: 3 })]
    expect(order(formed(jobOf(3, 3), table))).toBe("cab")
    expect(formed(jobOf(2, 2), [node("a", { firstRank: 0 }), node("b", { firstRank: 2 })]).phase).toMatchObject({
      verdict: { outcome: { error: { reason: "the rank table starts b at rank 2, but no node has rank 1" } } }
    })
  })

  it("refuses nodes whose rank tables were fitted to different faults", () => {
    const fits = [node("a", { firstRank: 0, worldSize: 3 }), node("b", { firstRank: 1, worldSize: 2 })]
    expect(formed(jobOf(2, 2), fits).phase).toMatchObject({
      verdict: { outcome: { error: { reason: expect.stringContaining("of a has 3 ranks, but the nodes have 2") } } }
    })
  })

  it("gives a node that only knows itself as loopback the address at which the others reached it", () => {
    const host = node("a", {}, { address: "127.0.0.1", storeAddress: "127.0.1.1" })
    expect(formed(jobOf(2, 2), [host, node("b")]).members.map(({ address }) => address)).toEqual([
      "10.0.0.1",
      "address of b"
    ])
  })

  it("names the hosts that a scheduler promised and that did not come", () => {
    const expected = { jobId: "id", startupTimeout: 1000, expectedHosts: ["a", "b", "c", "d"] }
    expect(startupTimeout(jobOf(4, 4), [node("a.example"), node("c", "none")], expected).missing).toBe(
      "1 of the 4 nodes that it needs came: a.example. Connected but not ready: c. Missing: b, d"
    )
  })

  const letters = [..."abcdefgh"]
  it.prop(
    "keeps every survivor in its place if that place still exists, and prefers it to a spare",
    [
      fc.shuffledSubarray(letters, { minLength: 1 }),
      fc.shuffledSubarray(letters, { minLength: 1 }),
      fc.integer({ min: 1, max: 8 })
    ],
    ([before, after, most]) => {
      const first = formed(
        jobOf(1, most),
        before.map((id, arrived) => node(id, {}, { arrived }))
      )
      const [was, is] = [`${order(first)}`, `${order(formed(over(first), after.map(again)))}`]
      expect(new Set(is).size).toBe(Math.min(most, after.length))
      for (const id of after.filter((id) => was.includes(id))) {
        expect(is).toContain(id)
        if (was.indexOf(id) < is.length) expect(is.indexOf(id)).toBe(was.indexOf(id))
      }
    },
    { fastCheck: { seed: 7 } }
  )
})
