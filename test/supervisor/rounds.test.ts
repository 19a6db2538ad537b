import { describe, expect, it } from "@effect/vitest"
import { FastCheck as fc } from "effect"
import { minorityOf } from "../../src/layers/watchdog/rules/collectives/calls.js"
import { holdingUp, makeRounds, type Rounds } from "../../src/layers/watchdog/rules/collectives/rounds.js"
import { fromPayload, toPayload } from "../../src/services/protocol/reduce.js"

const barrier = (rounds: Rounds, rank: number, group = "world", round = 1) =>
  rounds.join(rank, { _tag: "Join", group, round, operation: { _tag: "barrier" } }, 0)

describe("round matching", () => {
  it("completes at the last distinct rank, with a sum that does not depend on the order of arrival", () => {
    const ranks = fc.array(fc.tuple(fc.double({ min: -1e18, max: 1e18, noNaN: true }), fc.nat()), {
      minLength: 1,
      maxLength: 9
    })
    const property = fc.property(ranks, (given) => {
      const rounds = makeRounds(given.length)
      const arrivals = given.map(([value, time], rank) => ({ rank, value, time })).sort((a, b) => a.time - b.time)
      const operation = { _tag: "allReduce", op: "sum", type: "f64", length: 1 } as const
      const steps = arrivals.map(({ rank, value }) => {
        const join = () =>
          rounds.join(
            rank,
            { _tag: "Join", group: "world", round: 1, operation, payload: toPayload(Float64Array.of(value)) },
            0
          )
        const step = join()
        expect(join()._tag).toBe("Misused")
        return step
      })
      const last = steps.pop()
      expect(steps.filter(({ _tag }) => _tag !== "Waiting")).toEqual([])
      const sum = last?._tag === "Complete" ? fromPayload("f64", last.release.payloads[0] ?? "")[0] : undefined
      expect(sum).toBe(given.map(([value]) => value).reduce((a, b) => a + b))
      expect(rounds.pending()).toEqual([])
    })
    fc.assert(property, { seed: 3, numRuns: 200 })
  })

  it("keeps a name's new group apart from the old one that a slower member still has open", () => {
    const rounds = makeRounds(2)
    for (const rank of [0, 1]) rounds.open(rank, "pair", [0, 1])
    rounds.close(0, "pair")
    rounds.open(0, "pair", [0, 1])
    expect([barrier(rounds, 0, "pair")._tag, barrier(rounds, 1, "pair")._tag]).toEqual(["Waiting", "Aborted"])
    rounds.close(1, "pair")
    rounds.open(1, "pair", [0, 1])
    expect(barrier(rounds, 1, "pair")._tag).toBe("Complete")
  })

  it("follows waits to the end of the chain, and knows a cycle", () => {
    const rounds = makeRounds(3)
    for (const [name, members] of Object.entries({ a: [0, 1], b: [1, 2], c: [2, 0] })) {
      for (const rank of members) rounds.open(rank, name, members)
    }
    const first = barrier(rounds, 0, "a")
    const blamed = () => (first._tag === "Waiting" ? holdingUp(first.round, rounds.pending()) : undefined)
    barrier(rounds, 1, "b")
    expect(blamed()).toEqual({ ranks: [2], deadlock: false })
    barrier(rounds, 2, "c")
    expect(blamed()).toEqual({ ranks: [0, 1, 2], deadlock: true })
  })

  it("blames the minority of a mismatch, and clears no one in a tie", () => {
    const blamed = (calls: string) => minorityOf([...calls].map((operation, rank) => ({ rank, operation })))
    expect([blamed("baaa"), blamed("abac"), blamed("ab")]).toEqual([[0], [1, 3], [0, 1]])
  })
})
