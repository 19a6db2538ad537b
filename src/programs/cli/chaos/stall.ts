/**
 * Preloaded into each supervisor that `regroup chaos` may stall. While a file named `stalled` lies beside the run folder,
 * Node's calls on that folder do not return, as on a network disk. A synchronous one holds the event loop, as it would there.
 */
import fs from "node:fs"
import { syncBuiltinESMExports } from "node:module"
import { dirname, join } from "node:path"
import { setTimeout } from "node:timers/promises"

const pollMillis = 20
const runDir = process.argv.find((word) => word.startsWith("--run-dir="))?.slice("--run-dir=".length) ?? ""
const { existsSync, readlinkSync } = fs

const pathOf = (target: unknown): string => {
  try {
    return typeof target === "number" ? readlinkSync(`/proc/self/fd/${target}`) : String(target)
  } catch {
    return ""
  }
}

const isStalled = (target: unknown) =>
  existsSync(join(dirname(runDir), "stalled")) && `${pathOf(target)}/`.startsWith(`${runDir}/`)

const answered = async (target: unknown) => {
  while (isStalled(target)) await setTimeout(pollMillis)
}

type Call = (this: unknown, ...args: Array<unknown>) => unknown

const wrap = (owner: object, names: ReadonlyArray<string>, around: (call: Call) => Call) => {
  for (const name of names) {
    const call: Call = Reflect.get(owner, name)
    Reflect.set(owner, name, Object.assign(around(call), call))
  }
}

const calls = [
  ...["access", "appendFile", "lstat", "mkdir", "open", "readdir", "readFile", "rename", "rm", "stat", "unlink"],
  ...["utimes", "writeFile"]
]
const callsOnOpenFiles = ["fsync", "read", "write"]

const pause = new Int32Array(new SharedArrayBuffer(4))
wrap(
  fs,
  [...calls, ...callsOnOpenFiles, "exists"].map((name) => `${name}Sync`),
  (call) =>
    (...args) => {
      while (isStalled(args[0])) Atomics.wait(pause, 0, 0, pollMillis)
      return call(...args)
    }
)

wrap(fs, [...calls, ...callsOnOpenFiles], (call) => (...args) => {
  if (isStalled(args[0])) void answered(args[0]).then(() => call(...args))
  else call(...args)
})

const later =
  (target?: unknown) =>
  (call: Call): Call =>
    async function (...args) {
      await answered(target ?? args[0])
      return call.apply(this, args)
    }

wrap(fs.promises, calls, later())
wrap(fs.promises, ["open"], (open) => async (...args) => {
  const handle = Object(await open(...args))
  wrap(handle, ["read", "stat", "sync", "write", "writeFile"], later(args[0]))
  return handle
})
syncBuiltinESMExports()
