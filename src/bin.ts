#!/usr/bin/env node
/**
 * Loads the bundled command with V8's code cache, which spares each launch the parsing and compiling. As Python does
 * with its bytecode, the first job leaves the cache beside the bundle, if it may write there.
 */
import { createRequire } from "node:module"

// Unheard, one would open Node's debugger and the other would end the process.
for (const signal of ["SIGUSR1", "SIGUSR2"]) process.on(signal, () => {})

/** A hash of the bundle, put in by the build. V8 itself would take the cache of any source of the same length. */
declare const bundleHash: string

const require = createRequire(import.meta.url)
// An `import` of a built-in module would load all that it holds, streams and promises included.
const fs: typeof import("node:fs") = require("node:fs")
const { Script }: typeof import("node:vm") = require("node:vm")

/** The cache only saves time, so nothing that goes wrong with it matters. */
const ifPossible = <A>(action: () => A): A | undefined => {
  try {
    return action()
  } catch {
    return undefined
  }
}

const load = () => {
  const filename = require.resolve("./regroup.cjs")
  const cache = `${filename}.${bundleHash}-${process.version}-${process.arch}.cache`
  const cachedData = ifPossible(() => fs.readFileSync(cache))
  const script = new Script(fs.readFileSync(filename, "utf8"), { filename, ...(cachedData && { cachedData }) })
  const save = () => {
    const partial = `${cache}.${Math.random()}`
    const file = fs.openSync(partial, "wx")
    try {
      fs.writeFileSync(file, script.createCachedData())
      fs.renameSync(partial, cache)
    } finally {
      fs.rmSync(partial, { force: true })
    }
  }
  // The cache holds the functions that have run, so `--help` or a refused command line would make a poor one.
  if (cachedData === undefined && process.argv.length > 3) {
    const atExit = (status: number) => status === 0 && ifPossible(save)
    process.once("exit", atExit)
    // V8 refuses a cache that was made under other flags. This comes from cli/run/memory.ts.
    process.once("regroup:v8-flags", () => process.off("exit", atExit) && ifPossible(save))
  }
  return script.runInThisContext()
}

load()(require, import.meta.url)
