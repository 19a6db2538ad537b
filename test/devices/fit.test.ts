import { describe, expect, it } from "@effect/vitest"
import { Either, FastCheck as fc } from "effect"
import { chooseSources } from "../../src/layers/devices/restore.js"
import { fit } from "../../src/layers/devices/table/fit.js"
import type { RankTable } from "../../src/layers/devices/table/model.js"
import { readTable } from "../../src/layers/devices/table/read.js"
import { cloud, lab, serverList, superPods } from "./tables.js"

const read = (json: unknown) => Either.getOrThrow(readTable(json))
const kept = (json: unknown, need: number, ...faulty: ReadonlyArray<number>) => [
  ...Either.getOrThrow(fit(read(json), need, new Set(faulty))).keys()
]
const byRank = ({ servers }: RankTable) =>
  servers
    .flatMap((server) => server.devices.map(({ address, id, rank }) => ({ rank, device: [server.id, id, address] })))
    .sort((a, b) => a.rank - b.rank)

describe("fitting", () => {
  it("keeps the first healthy devices, up to the largest multiple", () => {
    expect(kept(serverList(8), 3)).toEqual([0, 1, 2, 3, 4, 5])
    expect(kept(serverList(8), 3, 1)).toEqual([0, 2, 3, 4, 5, 6])
  })

  it("keeps servers equal, and prefers few of them", () => {
    expect(kept(serverList(8, 8), 4, 2)).toEqual([0, 1, 3, 4, 5, 6, 8, 9, 10, 11, 12, 13])
    expect(kept(serverList(8, 8), 8, 2)).toEqual([8, 9, 10, 11, 12, 13, 14, 15])
    expect(kept(superPods(4, 4), 7, 2)).toEqual([0, 1, 3, 4, 5, 6, 7])
  })

  it("says how many devices are needed and how many are left", () => {
    const short = (need: number) => Either.getOrThrow(Either.flip(fit(read(serverList(4, 4)), need, new Set([0]))))
    expect(short(9)).toMatchObject({ _tag: "InsufficientClusterResourcesError", needed: 9, available: 7 })
    expect(short(7).message).toMatch(/7 needed, 7 available; HCCL needs the same number on every server/)
  })

  it("gives a valid table of the most whole replicas that the rules allow, for any faults", () => {
    const sizes = fc.oneof(
      fc.array(fc.integer({ min: 1, max: 8 }), { minLength: 1, maxLength: 4 }),
      fc
        .tuple(fc.integer({ min: 1, max: 4 }), fc.integer({ min: 1, max: 12 }))
        .map(([servers, each]) => Array<number>(servers).fill(each))
    )
    const makers = fc.constantFrom<(...sizes: ReadonlyArray<number>) => unknown>(serverList, superPods, lab, cloud)
    const property = fc.property(
      makers,
      sizes,
      fc.integer({ min: 1, max: 12 }),
      fc.array(fc.nat(24)),
      (make, sizes, need, faults) => {
        const json = make(...sizes)
        const table = read(json)
        const faulty = new Set(faults)
        const healthy = table.servers.map(({ devices }) => devices.filter(({ rank }) => !faulty.has(rank)).length)
        const even = make !== superPods && new Set(sizes).size === 1
        const allowed = (total: number) =>
          even
            ? healthy.some(
                (_, s) => total % (s + 1) === 0 && healthy.filter((count) => count >= total / (s + 1)).length > s
              )
            : total <= healthy.reduce((a, b) => a + b)
        const most = Array.from({ length: 48 }, (_, n) => (n + 1) * need).findLast(allowed)

        const result = fit(table, need, faulty)
        expect(Either.getOrUndefined(result)?.size).toBe(most)
        if (Either.isLeft(result)) return
        const after = read(table.rewrite(result.right))
        const survivors = byRank(table).filter(({ rank }) => result.right.has(rank))
        expect(byRank(after).map(({ device }) => device)).toEqual(survivors.map(({ device }) => device))
        expect(survivors.filter(({ rank }) => faulty.has(rank))).toEqual([])
        if (even) expect(new Set(after.servers.map(({ devices }) => devices.length)).size).toBe(1)
        expect(json).toEqual(make(...sizes))
      }
    )
    fc.assert(property, { seed: 8, numRuns: 500 })
  })
})

describe("the restore strategy", () => {
  const groups = [
    [0, 4],
    [1, 5],
    [2, 10]
  ]

  it("picks the lowest healthy holder of each shard", () => {
    expect(chooseSources(groups, new Set([0, 2])).variables).toEqual({
      RESTORE_RANKS: "1,4,10",
      RESTORE_RANKS_MAP: '{"0,4":4,"1,5":1,"2,10":10}'
    })
  })

  it("names a shard that is lost", () => {
    expect(chooseSources(groups, new Set([1, 5]))).toMatchObject({ lost: [[1, 5]], variables: { RESTORE_RANKS: "-1" } })
  })
})
