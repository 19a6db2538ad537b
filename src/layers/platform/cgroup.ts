import { readKernelFile } from "./procfs.js"

/** How many processes the kernel has killed in our cgroup for want of memory, if it says. */
export const outOfMemoryKills = (root = ""): number | undefined => {
  const groups = readKernelFile(`${root}/proc/self/cgroup`) ?? ""
  const v1 = /^\d+:(?:[^:]*,)?memory(?:,[^:]*)?:(.*)$/m.exec(groups)?.[1]
  const [mount, file] = v1 === undefined ? ["", "memory.events"] : ["/memory", "memory.oom_control"]
  const path = v1 ?? /^0::(.*)$/m.exec(groups)?.[1]
  if (path === undefined) return undefined
  // A container may see its own cgroup at the mount's root. A cgroup without the controller is counted in its parent.
  const parts = path.split("/")
  for (const folder of v1 === undefined
    ? parts.map((_, up) => parts.slice(0, parts.length - up).join("/"))
    : [v1, ""]) {
    const count = /^oom_kill (\d+)$/m.exec(readKernelFile(`${root}/sys/fs/cgroup${mount}${folder}/${file}`) ?? "")?.[1]
    if (count !== undefined) return Number(count)
  }
  return undefined
}
