import { mkdirSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { FastCheck } from "effect"
import { memoryHeadroom } from "../../src/layers/platform/cgroup.js"
import { newestWhole } from "../../src/layers/watchdog/rules/snapshots/inventory.js"
import { firstPace, intervalOf, withSample } from "../../src/layers/watchdog/rules/snapshots/pacing.js"
import { planOf, refusalOf } from "../cli/support.js"
import { workspace } from "../support/job.js"

const between = (min: number, max: number) => FastCheck.double({ min, max, noNaN: true })

describe("the pace", () => {
  it("settles within the overhead, near it, and is not put off by one slow copy", () => {
    const figures = [between(0.1, 5000), between(1, 10_000), between(0.005, 1), FastCheck.nat(9)] as const
    const settles = FastCheck.property(...figures, (cost, stepTime, overhead, slow) => {
      const paces = [firstPace]
      for (let n = 0; n < 20; n++)
        paces.push(withSample(paces[n], { cost: n === slow ? 1000 * cost : cost, stepTime }, overhead))
      const intervals = paces.map((pace) => intervalOf(pace, Number.POSITIVE_INFINITY))
      const last = intervals[20]
      expect(cost / (last * stepTime)).toBeLessThanOrEqual(overhead)
      expect(last).toBeLessThanOrEqual((2 * cost) / (overhead * stepTime) + 1)
      expect(Math.max(...intervals)).toBeLessThanOrEqual(Math.max(8, last))
      expect(intervalOf(paces[20], 3.5 * stepTime)).toBe(Math.min(3, last))
    })
    FastCheck.assert(settles, { seed: 1 })
  })

  it("is given as a percentage or a fraction", () => {
    const overheadOf = (text: string) => planOf(`--snapshot-overhead ${text} -m train`).settings.snapshotOverhead
    expect(["3%", "0.03", "100%"].map(overheadOf)).toEqual([0.03, 0.03, 1])
    for (const text of ["1", "3", "0%", "101%", "%", "off"])
      expect(refusalOf(`--snapshot-overhead ${text} -m train`)).toContain("as in 3% or 0.03")
  })
})

it("the newest snapshot with every own part and one whole cut is chosen", () => {
  const held = (attempt: number, serial: number, ...names: Array<string>) => ({
    header: { attempt, serial, step: serial, worldSize: 3, metrics: {} },
    parts: names.map((name) => ({ name: `${name}.bin`, size: 1 }))
  })
  const [first, second] = [
    ["rank-0", "rank-1", "shared-0-of-2", "shared-1-of-2"],
    ["rank-2", "shared-0-of-1"]
  ]
  const nodes = [
    {
      snapshots: [held(0, 9, ...first, "rank-2"), held(1, 2, ...first), held(1, 3, "rank-0", "rank-1", "shared-0-of-2")]
    },
    { snapshots: [held(1, 2, ...second), held(1, 3, "rank-2")] }
  ]
  expect(newestWhole(nodes)).toMatchObject({
    header: { serial: 2 },
    own: [{ nodes: [0] }, { nodes: [0] }, { nodes: [1] }]
  })
  expect(newestWhole(nodes.slice(0, 1))?.header.serial).toBe(9)
  expect(newestWhole(nodes.slice(1))).toBeUndefined()
})

it("the headroom is the least of the machine's and of each cgroup's above the job", () => {
  const headroomWith = (files: Record<string, string>) => {
    const root = workspace()
    for (const [path, text] of Object.entries({
      "proc/meminfo": "MemTotal: 90 kB\nMemAvailable:     8 kB\n",
      ...files
    })) {
      mkdirSync(dirname(join(root, path)), { recursive: true })
      writeFileSync(join(root, path), text)
    }
    return memoryHeadroom(root)
  }
  expect(headroomWith({})).toBe(8192)
  expect(
    headroomWith({
      "proc/self/cgroup": "0::/job/step\n",
      "sys/fs/cgroup/job/step/memory.max": "max\n",
      "sys/fs/cgroup/job/step/memory.current": "100\n",
      "sys/fs/cgroup/job/memory.max": "1000\n",
      "sys/fs/cgroup/job/memory.current": "900\n",
      "sys/fs/cgroup/job/memory.stat": "shmem 400\ninactive_file 20\nactive_file 3\n"
    })
  ).toBe(123)
  expect(
    headroomWith({
      "proc/self/cgroup": "4:memory:/hidden\n0::/\n",
      "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
      "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
      "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 20\n"
    })
  ).toBe(120)
})
