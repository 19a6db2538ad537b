import { readFileSync } from "node:fs"
import { join } from "node:path"
import * as Effect from "effect/Effect"

const read = (...path: ReadonlyArray<string>) =>
  Effect.orElseSucceed(
    Effect.try(() => readFileSync(join(...path), "utf8").trim()),
    () => ""
  )

/** Version 2 has both numbers in one file, and version 1 a file for each. No limit is `max` or -1. */
const quotaIn = Effect.fnUntraced(function* (folder: string) {
  const both = yield* read(folder, "cpu.max")
  const [quota, period] = both
    ? both.split(" ")
    : [yield* read(folder, "cpu.cfs_quota_us"), yield* read(folder, "cpu.cfs_period_us")]
  const cpus = Number(quota) / Number(period)
  return cpus > 0 ? cpus : Number.POSITIVE_INFINITY
})

/**
 * How many CPUs' worth of time this process's cgroup allows, or infinity. Those above it limit it too, and in a
 * container the top of the tree may be the only one that can be seen.
 */
export const cpuQuota = Effect.fnUntraced(function* (root = "/") {
  const folders = (yield* read(root, "proc/self/cgroup")).split("\n").flatMap((line) => {
    const [, controllers = "", path] = /^\d+:([^:]*):(.*)$/.exec(line) ?? []
    if (path === undefined || (controllers !== "" && !controllers.split(",").includes("cpu"))) return []
    const steps = path.split("/")
    return steps.map((_, depth) => join(root, "sys/fs/cgroup", controllers, ...steps.slice(0, depth + 1)))
  })
  return Math.min(...(yield* Effect.forEach(folders, quotaIn)))
})
