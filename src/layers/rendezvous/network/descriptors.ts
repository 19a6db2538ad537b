import { readKernelFile } from "../../platform/procfs.js"

/* How much of this process's limit of open files may go to connections from anyone. The job needs the rest. */

const openFileLimit = () =>
  Number(/^Max open files +(\d+)/m.exec(readKernelFile("/proc/self/limits") ?? "")?.[1] ?? Number.POSITIVE_INFINITY)

/** For connections that wait on one port: `wanted`, or a sixteenth of the limit. */
export const smallShare = (wanted: number): number => Math.min(wanted, Math.ceil(openFileLimit() / 16))

/** For connections that may be a job's ranks: `wanted`, or what leaves free half of the limit or 2,048. */
export const largeShare = (wanted: number): number => {
  const limit = openFileLimit()
  return Math.min(wanted, Math.max(Math.ceil(limit / 2), limit - 2048))
}
