import { mkdirSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import * as Effect from "effect/Effect"
import { expect, it } from "vitest"
import { cpuQuota } from "../../src/programs/cli/run/cpuQuota.js"
import { workspace } from "../support/job.js"

const v1 = (folder: string, quota: number) => ({
  [`${folder}/cpu.cfs_quota_us`]: `${quota}\n`,
  [`${folder}/cpu.cfs_period_us`]: "100000\n"
})

it.each<[string, string, Record<string, string>, number]>([
  ["version 2", "0::/", { "cpu.max": "150000 100000\n" }, 1.5],
  ["a parent's", "0::/a/b", { "a/cpu.max": "200000 100000\n", "a/b/cpu.max": "max 100000\n" }, 2],
  ["version 1", "3:cpuset:/\n2:cpu,cpuacct:/job", { ...v1("cpu,cpuacct", -1), ...v1("cpu,cpuacct/job", 400_000) }, 4],
  ["a container's, whose path is the host's", "1:cpu:/docker/4f", v1("cpu", 50_000), 0.5],
  ["none", "0::/\n1:cpu:/", { "cpu.max": "max 100000\n", "other/cpu.max": "1 1", ...v1("cpu", -1) }, Infinity]
])("finds the CPU quota: %s", async (_, membership, tree, cpus) => {
  const root = workspace()
  const files = Object.entries(tree).map(([path, text]) => [`sys/fs/cgroup/${path}`, text] as const)
  for (const [path, text] of [...files, ["proc/self/cgroup", `${membership}\n`] as const]) {
    mkdirSync(dirname(join(root, path)), { recursive: true })
    writeFileSync(join(root, path), text)
  }
  expect(await Effect.runPromise(cpuQuota(root))).toBe(cpus)
})
