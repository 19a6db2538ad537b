import { type ChildProcess, type SpawnOptions, spawn } from "node:child_process"
import { mkdtempSync, readdirSync, readFileSync, realpathSync, rmSync, writeFileSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { fileURLToPath } from "node:url"
import { onTestFinished } from "vitest"
import { python } from "./tools.js"

export const root = fileURLToPath(new URL("../..", import.meta.url))
export const bin = join(root, "dist/cli/bin.js")

/** A folder with the given files, removed when the test ends. */
export const workspace = (files: Record<string, string> = {}): string => {
  const folder = realpathSync(mkdtempSync(join(tmpdir(), "regroup-test-")))
  for (const [name, text] of Object.entries(files)) writeFileSync(join(folder, name), text)
  onTestFinished(() => rmSync(folder, { recursive: true, force: true, maxRetries: 3 }))
  return folder
}

/** Waits for a condition rather than for a time, so that a busy machine cannot fail a test. */
export const until = async <A>(what: string | (() => string), look: () => A, limit = 120_000) => {
  const deadline = performance.now() + limit
  for (;;) {
    const seen = await look()
    if (seen) return seen
    if (performance.now() > deadline) throw new Error(`Gave up waiting for ${typeof what === "string" ? what : what()}`)
    await sleep(20)
  }
}

export interface Finished {
  readonly code: number | null
  readonly signal: NodeJS.Signals | null
  readonly stdout: string
  readonly stderr: string
}

export interface Running {
  readonly child: ChildProcess
  readonly pid: number
  /** Both streams so far. */
  readonly output: () => string
  readonly waitFor: (pattern: RegExp) => Promise<RegExpMatchArray>
  readonly finished: Promise<Finished>
}

/** Starts a process that is killed when the test ends. `env` adds to the test's own. */
export const start = (command: string, args: ReadonlyArray<string>, options: SpawnOptions = {}): Running => {
  const env = { ...process.env, PYTHON_EXEC: python, ...options.env }
  const child = spawn(command, args, { stdio: ["ignore", "pipe", "pipe"], ...options, env })
  const text = { stdout: "", stderr: "" }
  for (const name of ["stdout", "stderr"] as const) {
    child[name]?.setEncoding("utf8").on("data", (chunk: string) => {
      text[name] += chunk
    })
  }
  const finished = new Promise<Finished>((resolve, reject) => {
    child.on("error", reject).on("close", (code, signal) => resolve({ code, signal, ...text }))
  })
  onTestFinished(() => void child.kill("SIGKILL"))
  const output = () => text.stdout + text.stderr
  const waitFor = (pattern: RegExp) =>
    until(
      () => `${pattern} in:\n${output()}`,
      () => output().match(pattern)
    )
  return { child, pid: child.pid ?? Number.NaN, output, waitFor, finished }
}

/** Starts the built command. */
export const regroup = (args: ReadonlyArray<string>, options: SpawnOptions & { readonly cwd: string }): Running =>
  start(process.execPath, [bin, ...args], options)

export const readResult = (runDir: string) => JSON.parse(readFileSync(join(runDir, "result.json"), "utf8"))

/** Every whole line of every node's journal. */
export const readEvents = (runDir: string) =>
  readdirSync(join(runDir, "events"))
    .flatMap((file) =>
      readFileSync(join(runDir, "events", file), "utf8")
        .split("\n")
        .slice(0, -1)
    )
    .map((line) => JSON.parse(line))

/** A zombie counts as gone. */
export const isAlive = (pid: number): boolean => {
  try {
    return !/\) [ZX] /.test(readFileSync(`/proc/${pid}/stat`, "utf8"))
  } catch {
    return false
  }
}
