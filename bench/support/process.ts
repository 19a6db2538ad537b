import { type SpawnOptions, spawn } from "node:child_process"
import { readdirSync, readFileSync } from "node:fs"
import { setTimeout as sleep } from "node:timers/promises"
import { fileURLToPath } from "node:url"
import { python } from "../../test/support/tools.js"

export { python }

export const bin = fileURLToPath(new URL("../../dist/cli/bin.js", import.meta.url))

/** The path of a file in bench/workers. */
export const worker = (file: string): string => fileURLToPath(new URL(`../workers/${file}`, import.meta.url))

export interface Job {
  readonly pid: number
  /** Both streams so far. */
  readonly output: () => string
  /** Waits until `look` finds something in the output. Rejects if the job ends first, or after 2 minutes. */
  readonly until: <A>(look: (output: string) => A | null | undefined | false) => Promise<A>
  /** Waits for the end, and gives the output. Rejects unless the exit status is 0. */
  readonly succeeded: () => Promise<string>
  /** Sends SIGTERM and waits for the end. */
  readonly end: () => Promise<void>
}

const live = new Set<Job>()

/** Ends whatever a benchmark has left running. */
export const endAll = () => Promise.all([...live].map((job) => job.end()))

/** `env` adds to this process's own. */
export const start = (command: string, args: ReadonlyArray<string>, options: SpawnOptions = {}): Job => {
  const env = { ...process.env, PYTHON_EXEC: python, ...options.env }
  const child = spawn(command, args, { stdio: ["ignore", "pipe", "pipe"], ...options, env })
  let text = ""
  for (const stream of [child.stdout, child.stderr]) {
    stream?.setEncoding("utf8").on("data", (chunk: string) => {
      text += chunk
    })
  }
  const closed = new Promise<number | null>((resolve, reject) => child.on("error", reject).on("close", resolve))
  const failure = (what: string) => new Error(`${command} ${args.join(" ")} ${what}:\n${text.slice(-4000)}`)
  const job: Job = {
    pid: child.pid ?? Number.NaN,
    output: () => text,
    until: async (look) => {
      for (const deadline = performance.now() + 120_000; ; ) {
        const found = look(text)
        if (found !== null && found !== undefined && found !== false) return found
        if (!live.has(job)) throw failure("ended too early")
        if (performance.now() > deadline) throw failure("is stuck")
        await sleep(50)
      }
    },
    succeeded: async () => {
      if ((await closed) !== 0) throw failure("failed")
      return text
    },
    end: async () => {
      child.kill("SIGTERM")
      await closed
    }
  }
  live.add(job)
  child.on("close", () => live.delete(job))
  return job
}

export type Launcher = (args: ReadonlyArray<string>, options: SpawnOptions & { readonly cwd: string }) => Job

/** The built command. */
export const regroup: Launcher = (args, options) => start(process.execPath, [bin, ...args], options)

/** torchrun at its best: without a new store for each attempt, its restarts often fail. */
export const torchrunEnvironment = { TORCH_DISABLE_SHARE_RDZV_TCP_STORE: "1" }

export const torchrun: Launcher = (args, options) =>
  start(options.env?.PYTHON_EXEC ?? python, ["-m", "torch.distributed.run", ...args], {
    ...options,
    env: { ...torchrunEnvironment, ...options.env }
  })

/** A process's memory in MB: all that is resident, or that with each shared page split among its users. */
export const memory = (pid: number, kind: "Rss" | "Pss" = "Rss"): number =>
  Number(readFileSync(`/proc/${pid}/smaps_rollup`, "utf8").match(new RegExp(`^${kind}:\\s+(\\d+)`, "m"))?.[1]) / 1024

/** The CPU time that each living thread of a process has used, in milliseconds, by thread id. */
export const threadTimes = (pid: number): Map<number, number> =>
  new Map(
    readdirSync(`/proc/${pid}/task`).map((thread) => [
      Number(thread),
      Number.parseInt(readFileSync(`/proc/${pid}/task/${thread}/schedstat`, "utf8"), 10) / 1e6
    ])
  )

export const cpuTime = (pid: number): number => [...threadTimes(pid).values()].reduce((sum, time) => sum + time, 0)
