import { describe, expect, it } from "@effect/vitest"
import { Effect } from "effect"
import { nodeViolationsIn } from "../simulation/nodes/invariants.js"
import { type NodeFault, type NodeScenario, nodeTimeout } from "../simulation/nodes/scenario.js"
import { play, simulateNodes } from "../simulation/nodes/simulate.js"
import { measureTraffic } from "../simulation/nodes/traffic.js"

const threeNodes = (store: NodeScenario["store"], ...faults: Array<NodeFault>): NodeScenario => ({
  store,
  faults,
  minNodes: 1,
  maxNodes: 3,
  starts: [0, 500, 1000].map((at) => ({ at, workers: 1, skew: at * 1e6 })),
  maxRestarts: 100,
  maxDelay: 5,
  stepMillis: 5000,
  finishAt: 60_000
})

const at = 10_000
const forever = 3_600_000

describe("simulated nodes", () => {
  it.live("keep every invariant through drawn faults, and a seed repeats", () =>
    Effect.gen(function* () {
      for (let seed = 0; seed < 40; seed++) {
        expect([seed, ...(yield* simulateNodes(seed)).violations]).toEqual([seed])
        // A run never yields to the event loop, and the test runner needs it.
        yield* Effect.sleep(1)
      }
      expect(yield* simulateNodes(3)).toEqual(yield* simulateNodes(3))
    })
  )

  it.live.each<[NodeScenario["store"], NodeFault, string, number]>([
    ["hosted", { _tag: "Kill", node: 1, at }, "n1", 200],
    ["hosted", { _tag: "Partition", nodes: [2], lasts: forever, at }, "n2", nodeTimeout + 200],
    ["etcd", { _tag: "Kill", node: 0, at }, "n0", 200],
    ["etcd", { _tag: "NoStore", nodes: [0], lasts: forever, at }, "n0", 3 * nodeTimeout + 200],
    ["etcd", { _tag: "PowerLoss", node: 0, at }, "n0", nodeTimeout + 500],
    ["etcd", { _tag: "Partition", nodes: [0], lasts: forever, at }, "n0", nodeTimeout + 500],
    ["etcd", { _tag: "Partition", nodes: [1], lasts: forever, at }, "n1", nodeTimeout + 200]
  ])("name the lost node and start again in time: %j", ([store, fault, node, within]) =>
    Effect.gen(function* () {
      const { trace, violations } = yield* play(threeNodes(store, fault), 0)
      expect(violations).toEqual([])
      expect(trace.find((entry) => entry._tag === "AttemptDecided" && `n${entry.node}` !== node)).toMatchObject({
        verdict: { outcome: { error: { node } } }
      })
      const again = trace.find((entry) => entry._tag === "RankBegan" && entry.attempt === 1)
      expect(again?.at).toBeLessThan(at + within)
    })
  )

  it.live.each([3, 40])("count %i earlier failures against the budget after the leader is killed", (crashes) =>
    Effect.gen(function* () {
      // A node that kept crashing would be evicted.
      const crash = (index: number): NodeFault => ({ _tag: "CrashRank", node: 1 + (index % 2), at: at + 500 * index })
      const earlier = Array.from({ length: crashes }, (_, index) => crash(index))
      const kill: NodeFault = { _tag: "Kill", node: 0, at: 35_000 }
      const nodes = threeNodes("etcd", ...earlier, kill, crash(60), crash(70))
      const scenario = { ...nodes, maxRestarts: crashes + 2, stepMillis: 100 }
      const { trace, violations } = yield* play(scenario, 0)
      expect(violations).toEqual([])
      expect(trace.findLast(({ _tag }) => _tag === "RankBegan")).toMatchObject({ attempt: crashes + 2 })
      expect(trace.findLast(({ _tag }) => _tag === "JobEnded")).toMatchObject({ status: "failed" })
    })
  )

  it.live("tell a spare of the job's end, though its watch has fallen silent", () =>
    Effect.gen(function* () {
      const scenario = { ...threeNodes("etcd", { _tag: "SilentWatches", at, lasts: 0 }), maxNodes: 2 }
      const { trace, violations } = yield* play(scenario, 0)
      expect(violations).toEqual([])
      expect(trace.find(({ _tag, node }) => _tag === "JobEnded" && node === 2)).toMatchObject({ status: "succeeded" })
    })
  )

  it.live("ride out an outage of twice the node timeout", () =>
    Effect.gen(function* () {
      const { trace, violations } = yield* play(
        threeNodes("etcd", { _tag: "StoreOutage", at, lasts: 2 * nodeTimeout }),
        0
      )
      expect(violations).toEqual([])
      expect(trace.filter(({ _tag }) => _tag === "RankBegan")).toHaveLength(3)
    })
  )

  it.live("spend one restart on an outage that comes when only some have heard of the attempt", () =>
    Effect.gen(function* () {
      const { transcript, violations } = yield* simulateNodes(1189)
      expect(violations).toEqual([])
      expect(transcript.join("\n")).toMatch(
        /"faults":\[\{"_tag":"StoreOutage".*attempt 0, NodeLostError.*attempt 1, Succeeded/s
      )
    })
  )

  it.live("let a spare take over only once the members, cut off together, have stopped", () =>
    Effect.gen(function* () {
      const scenario = { ...threeNodes("etcd", { _tag: "Partition", nodes: [0, 1], at, lasts: forever }), maxNodes: 2 }
      const { run, trace, violations } = yield* play(scenario, 0)
      expect(violations).toEqual([])
      expect(trace.findLast(({ _tag }) => _tag === "JobEnded")).toMatchObject({ node: 2, status: "succeeded" })

      // The invariants would notice if the old ranks had lived on, or if a rank had two holders.
      const overlapping = trace.filter(({ _tag }) => _tag !== "RankEnded")
      expect(nodeViolationsIn({ scenario, run, trace: overlapping })).toEqual([
        "attempt 1 began while attempt 0 was live"
      ])
      const doubled = trace.flatMap((entry) => (entry.node === 2 && "rank" in entry ? [entry, entry] : [entry]))
      expect(nodeViolationsIn({ scenario, run, trace: doubled })).toEqual(["rank 0 of attempt 1 was held twice"])
    })
  )

  it.live("send the store nothing for a step", () =>
    Effect.gen(function* () {
      const { traffic: few } = yield* measureTraffic({ nodes: 4, steps: 1, loseNode: false })
      const { traffic: many } = yield* measureTraffic({ nodes: 4, steps: 100, loseNode: false })
      expect(many.linkMessages).toBeGreaterThan(few.linkMessages + 500)
      expect([many.storeMessages, many.storeWrites]).toEqual([few.storeMessages, few.storeWrites])
    })
  )

  it.live("lose the first of 100 nodes with traffic in proportion to their number", () =>
    Effect.gen(function* () {
      const small = yield* measureTraffic({ nodes: 10, steps: 1, loseNode: true })
      const { trace, traffic, violations } = yield* measureTraffic({ nodes: 100, steps: 1, loseNode: true })
      expect(violations).toEqual([])
      expect(trace.filter((entry) => entry._tag === "RankBegan" && entry.attempt === 1)).toHaveLength(99)
      for (const count of ["storeWrites", "storeMessages", "linkMessages"] as const) {
        expect(traffic[count] / 100).toBeLessThan((1.2 * small.traffic[count]) / 10)
      }
      expect(traffic.largestValue).toBeLessThan(15_000)
    })
  )
})
