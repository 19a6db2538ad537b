import { closeSync, openSync, readdirSync, readFileSync, readlinkSync, readSync } from "node:fs"
import { constants } from "node:os"

/* What Linux says about processes. Where there is no /proc, every answer is empty. */

export interface ProcessInfo {
  readonly pid: number
  readonly name: string
  /** The kernel's letter: R, S, D, T and so on. */
  readonly state: string
  readonly parent: number
  readonly group: number
  readonly session: number
  /** In ticks since boot. With the pid, it names one process for ever. */
  readonly startedAt: number
  /** Bit n - 1 is set if the process ignores signal n. */
  readonly ignored: number
  /** The same for the signals that it has a handler for. */
  readonly caught: number
}

/** A file's text, or nothing if it cannot be read. */
export const readText = (path: string): string | undefined => {
  try {
    return readFileSync(path, "utf8")
  } catch {
    return undefined
  }
}

// A restart waits for a look at every process of the machine, and this is three times as fast as readFileSync.
const scratch = Buffer.allocUnsafe(1024)
const readStat = (pid: number): string | undefined => {
  let fd: number | undefined
  try {
    fd = openSync(`/proc/${pid}/stat`, "r")
    return scratch.toString("latin1", 0, readSync(fd, scratch))
  } catch {
    return undefined
  } finally {
    if (fd !== undefined) closeSync(fd)
  }
}

/** A living process. A zombie is gone, unless other threads of it still run. */
export const processInfo = (pid: number): ProcessInfo | undefined => {
  const stat = readStat(pid)
  if (!stat) return undefined
  const nameEnd = stat.lastIndexOf(")")
  const fields = stat.slice(nameEnd + 2).split(" ", 32)
  const state = fields[0] ?? "X"
  if (state === "X" || (state === "Z" && Number(fields[17]) <= 1)) return undefined
  return {
    pid,
    name: stat.slice(stat.indexOf("(") + 1, nameEnd),
    state,
    parent: Number(fields[1]),
    group: Number(fields[2]),
    session: Number(fields[3]),
    startedAt: Number(fields[19]),
    ignored: Number(fields[30]),
    caught: Number(fields[31])
  }
}

const numbersIn = (folder: string): Array<number> => {
  try {
    return readdirSync(folder).map(Number).filter(Number.isInteger)
  } catch {
    return []
  }
}

export const allPids = (): Array<number> => numbersIn("/proc")

/** These processes and their descendants, found without a look at any other. */
export const withDescendants = (pids: Iterable<number>): Set<number> => {
  const found = new Set(pids)
  for (const pid of found) {
    for (const thread of numbersIn(`/proc/${pid}/task`)) {
      for (const child of readText(`/proc/${pid}/task/${thread}/children`)?.match(/\d+/g) ?? [])
        found.add(Number(child))
    }
  }
  return found
}

/** Whether the process was started with this `NAME=value`. */
export const startedWith = (pid: number, variable: string): boolean =>
  readText(`/proc/${pid}/environ`)?.includes(variable) ?? false

/** A link's target, or nothing if it cannot be read. */
export const readLink = (path: string): string | undefined => {
  try {
    return readlinkSync(path)
  } catch {
    return undefined
  }
}

/** Whether the process's standard output or error is in this folder. */
export const writesInto = (pid: number, folder: string): boolean =>
  [1, 2].some((fd) => readLink(`/proc/${pid}/fd/${fd}`)?.startsWith(`${folder}/`))

/** The files that the process has open or mapped. */
export const filesOf = (pid: number): ReadonlyArray<string> => [
  ...numbersIn(`/proc/${pid}/fd`).flatMap((fd) => readLink(`/proc/${pid}/fd/${fd}`) ?? []),
  ...(readText(`/proc/${pid}/maps`)?.match(/\/.*/g) ?? [])
]

/** Whether a mask such as `ignored` has this signal. */
export const hasSignal = (mask: number, name: NodeJS.Signals): boolean =>
  ((mask >> (constants.signals[name] - 1)) & 1) === 1

export const isSignal = (name: string): name is NodeJS.Signals => Object.hasOwn(constants.signals, name)

/** Sends a signal to a process, or to a group if negative. False if there is none that we may signal. */
export const signal = (target: number, name: NodeJS.Signals | number): boolean => {
  try {
    return process.kill(target, name)
  } catch {
    return false
  }
}

/** How many processes the kernel has killed in our cgroup for want of memory, if it says. */
export const outOfMemoryKills = (root = ""): number | undefined => {
  const groups = readText(`${root}/proc/self/cgroup`) ?? ""
  const v1 = /^\d+:(?:[^:]*,)?memory(?:,[^:]*)?:(.*)$/m.exec(groups)?.[1]
  const [mount, file] = v1 === undefined ? ["", "memory.events"] : ["/memory", "memory.oom_control"]
  const path = v1 ?? /^0::(.*)$/m.exec(groups)?.[1]
  if (path === undefined) return undefined
  // A container may see its own cgroup at the mount's root. A cgroup without the controller is counted in its parent.
  const parts = path.split("/")
  for (const folder of v1 === undefined
    ? parts.map((_, up) => parts.slice(0, parts.length - up).join("/"))
    : [v1, ""]) {
    const count = /^oom_kill (\d+)$/m.exec(readText(`${root}/sys/fs/cgroup${mount}${folder}/${file}`) ?? "")?.[1]
    if (count !== undefined) return Number(count)
  }
  return undefined
}
