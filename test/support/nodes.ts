import { readFileSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Scope from "effect/Scope"
import { onTestFailed, onTestFinished } from "vitest"
import { freePort } from "../../src/layers/rendezvous/network/freePort.js"
import { type Running, readResult, regroup, workspace } from "./job.js"

/** A port that no job and no other test takes until this test ends. */
export const reservePort = (): Promise<number> => {
  const scope = Effect.runSync(Scope.make())
  onTestFinished(() => Effect.runPromise(Scope.close(scope, Exit.void)))
  return Effect.runPromise(Scope.extend(freePort, scope))
}

/** Says who it is, and runs until the file `finish` or `finish.RANK` exists, or fails on `fail.ATTEMPT.RANK`. */
const shellWorker = `
echo "up attempt=$REGROUP_ATTEMPT rank=$RANK world=$WORLD_SIZE restarts=$TORCHELASTIC_RESTART_COUNT master=$MASTER_ADDR:$MASTER_PORT pid=$$ ."
until [ -e finish ] || [ -e finish.$RANK ]; do
  [ -e fail.$REGROUP_ATTEMPT.$RANK ] && exit 7
  sleep 0.1
done
`

export interface Agent extends Running {
  /** What its first worker said on starting in that attempt. */
  readonly up: (attempt: number) => Promise<Record<"rank" | "world" | "restarts" | "pid", number> & { master: string }>
  readonly result: () => ReturnType<typeof readResult>
  /** Each attempt's number, outcome and error, as its own run folder has them. */
  readonly story: () => Array<string>
}

export interface AgentOptions {
  readonly env?: NodeJS.ProcessEnv
  readonly program?: ReadonlyArray<string>
  /** By default each agent has its own. Null leaves the choice to Regroup. */
  readonly runDir?: string | null
  readonly start?: typeof regroup
}

/** Agents of one job, in one working folder and with one config folder. */
export const nodes = (common: ReadonlyArray<string>, files: Record<string, string> = {}) => {
  const cwd = workspace({ "worker.sh": shellWorker, ...files })
  let count = 0
  const agent = (flags: ReadonlyArray<string> = [], options: AgentOptions = {}): Agent => {
    const { program = ["--no-python", "sh", "worker.sh"], runDir = `run${count++}`, start = regroup } = options
    const env = { XDG_CONFIG_HOME: join(cwd, "config"), REGROUP_TOKEN: "", ...options.env }
    const folder = runDir === null ? [] : ["--run-dir", runDir]
    const running = start(["--restart-backoff", "off", ...common, ...flags, ...folder, ...program], { cwd, env })
    onTestFailed(() => console.error(`Agent ${running.pid} (${flags.join(" ")}):\n${running.output()}`))
    const result = () => readResult(join(cwd, runDir ?? ""))
    return {
      ...running,
      result,
      up: async (attempt) => {
        const line = `up attempt=${attempt} rank=(\\d+) world=(\\d+) restarts=(\\d+) master=(\\S+) pid=(\\d+) `
        const [, rank, world, restarts, master = "", pid] = await running.waitFor(new RegExp(line))
        return { rank: Number(rank), world: Number(world), restarts: Number(restarts), pid: Number(pid), master }
      },
      story: () =>
        result().attempts.map(
          (each: { attempt: number; outcome: string; failure: { _tag: string } | null }) =>
            `${each.attempt} ${each.failure?._tag ?? each.outcome}`
        )
    }
  }
  return {
    cwd,
    agent,
    touch: (name: string) => writeFileSync(join(cwd, name), ""),
    read: (name: string) => readFileSync(join(cwd, name), "utf8")
  }
}

export const exitCodes = async (agents: ReadonlyArray<Running>) =>
  (await Promise.all(agents.map(({ finished }) => finished))).map(({ code }) => code)

/** The agents in the order of their ranks in that attempt. */
export const byRank = async <const Agents extends ReadonlyArray<Agent>>(agents: Agents, attempt: number) => {
  const ranked = await Promise.all(agents.map(async (agent) => ({ agent, ...(await agent.up(attempt)) })))
  return ranked.sort((a, b) => a.rank - b.rank).map(({ agent }) => agent) as unknown as Agents
}
