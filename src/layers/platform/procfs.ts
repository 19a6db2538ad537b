import { closeSync, openSync, readdirSync, readFileSync, readlinkSync, readSync } from "node:fs"
import { orNothing } from "./files.js"

/* What Linux says about processes. Where there is no /proc, every answer is empty. */

export interface ProcessInfo {
  readonly pid: number
  readonly name: string
  /** The kernel's letter: R, S, D, T and so on. */
  readonly state: string
  readonly parent: number
  readonly group: number
  readonly session: number
  /** Milliseconds of CPU time, with that of the children that it has reaped. */
  readonly cpu: number
  /** In ticks since boot. With the pid, it names one process for ever. */
  readonly startedAt: number
  /** Bit n - 1 is set if the process ignores signal n. */
  readonly ignored: number
  /** The same for the signals that it has a handler for. */
  readonly caught: number
}

/** The text of a file in /proc or /sys, or nothing if it cannot be read. */
export const readKernelFile = (path: string): string | undefined => orNothing(() => readFileSync(path, "utf8"))

// A restart waits for a scan of every process on the machine, and this is three times as fast as readFileSync.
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

/** The tick of /proc is the same on every Linux that Node runs on. */
const tickMillis = 10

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
    cpu: tickMillis * (Number(fields[11]) + Number(fields[12]) + Number(fields[13]) + Number(fields[14])),
    startedAt: Number(fields[19]),
    ignored: Number(fields[30]),
    caught: Number(fields[31])
  }
}

const numbersIn = (folder: string): Array<number> =>
  (orNothing(() => readdirSync(folder)) ?? []).map(Number).filter(Number.isInteger)

export const allPids = (): Array<number> => numbersIn("/proc")

/** These processes and their descendants, found without scanning the whole machine. */
export const withDescendants = (pids: Iterable<number>): Set<number> => {
  const found = new Set(pids)
  for (const pid of found) {
    for (const thread of numbersIn(`/proc/${pid}/task`)) {
      for (const child of readKernelFile(`/proc/${pid}/task/${thread}/children`)?.match(/\d+/g) ?? [])
        found.add(Number(child))
    }
  }
  return found
}

/** Whether the process was started with this `NAME=value`. */
export const startedWith = (pid: number, variable: string): boolean =>
  readKernelFile(`/proc/${pid}/environ`)?.includes(variable) ?? false

/** A link's target, or nothing if it cannot be read. */
export const readLink = (path: string): string | undefined => orNothing(() => readlinkSync(path))

/** Whether the process's standard output or error is in this folder. */
export const writesInto = (pid: number, folder: string): boolean =>
  [1, 2].some((fd) => readLink(`/proc/${pid}/fd/${fd}`)?.startsWith(`${folder}/`))

/** The files that the process has open or mapped. */
export const filesOf = (pid: number): ReadonlyArray<string> => [
  ...numbersIn(`/proc/${pid}/fd`).flatMap((fd) => readLink(`/proc/${pid}/fd/${fd}`) ?? []),
  ...(readKernelFile(`/proc/${pid}/maps`)?.match(/\/.*/g) ?? [])
]

const sumOf = (pid: number, file: string, figures: RegExp) =>
  [...(readKernelFile(`/proc/${pid}/${file}`) ?? "").matchAll(figures)].reduce((sum, [, n]) => sum + Number(n), 0)

export const residentBytes = (pid: number): number => 1024 * sumOf(pid, "status", /^VmRSS:\s*(\d+)/gm)

/** It grows with all that the process reads or writes, also through a mapping. */
export const transferredBytes = (pid: number): number =>
  sumOf(pid, "io", /^(?:[rw]char|read_bytes|write_bytes): (\d+)/gm)
