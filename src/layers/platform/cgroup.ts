import { readKernelFile } from "./procfs.js"

/** Our cgroup of the memory controller and those above it, the innermost first. */
const memoryGroups = (root: string) => {
  const groups = readKernelFile(`${root}/proc/self/cgroup`) ?? ""
  const v1 = /^\d+:(?:[^:]*,)?memory(?:,[^:]*)?:(.*)$/m.exec(groups)?.[1]
  const parts = (v1 ?? /^0::(.*)$/m.exec(groups)?.[1])?.split("/") ?? []
  const mount = `${root}/sys/fs/cgroup${v1 === undefined ? "" : "/memory"}`
  // A container may see its own cgroup at the mount's root.
  return { isV1: v1 !== undefined, folders: parts.map((_, up) => mount + parts.slice(0, parts.length - up).join("/")) }
}

/** Reads a file once, and gives the number after any label in it. */
const figuresIn = (file: string) => {
  const text = readKernelFile(file) ?? ""
  return (label = ""): number | undefined => {
    const digits = new RegExp(`^${label}\\s*(\\d+)`, "m").exec(text)?.[1]
    return digits === undefined ? undefined : Number(digits)
  }
}

/** How many processes the kernel has killed in our cgroup for want of memory, if it says. */
export const outOfMemoryKills = (root = ""): number | undefined => {
  const { folders, isV1 } = memoryGroups(root)
  // A cgroup without the controller is counted in its parent.
  for (const folder of folders) {
    const count = figuresIn(`${folder}/${isV1 ? "memory.oom_control" : "memory.events"}`)("oom_kill ")
    if (count !== undefined) return count
  }
  return undefined
}

/** The limit of the machine or of a cgroup above us, whichever is nearest, and the bytes left. Cached files make way. */
export const nearestMemoryLimit = (root = ""): { readonly free: number; readonly limit: number } => {
  const { folders, isV1 } = memoryGroups(root)
  const [limitFile, usageFile, total] = isV1 ? ["limit_in_bytes", "usage_in_bytes", "total_"] : ["max", "current", ""]
  const meminfo = figuresIn(`${root}/proc/meminfo`)
  const ofMachine = (label: string) =>
    Math.min(Number.MAX_SAFE_INTEGER, 1024 * (meminfo(label) ?? Number.POSITIVE_INFINITY))
  const machine = { free: ofMachine("MemAvailable:"), limit: ofMachine("MemTotal:") }
  const inGroups = folders.flatMap((folder) => {
    const limit = figuresIn(`${folder}/memory.${limitFile}`)()
    // Version 1 gives a huge number for no limit.
    if (limit === undefined || limit > Number.MAX_SAFE_INTEGER) return []
    const usage = figuresIn(`${folder}/memory.${usageFile}`)()
    if (usage === undefined) return []
    const stat = figuresIn(`${folder}/memory.stat`)
    const cached = (kind: string) => stat(`${total}${kind}_file `) ?? 0
    return [{ limit, free: Math.max(0, limit - usage + cached("active") + cached("inactive")) }]
  })
  return inGroups.reduce((nearest, other) => (other.free < nearest.free ? other : nearest), machine)
}

/** How many more bytes we can use. */
export const memoryHeadroom = (root = ""): number => nearestMemoryLimit(root).free
