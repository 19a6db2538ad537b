import { readFileSync } from "node:fs"
import { join } from "node:path"
import { expect } from "vitest"
import { readEvents, readResult, regroup, workspace } from "../support/job.js"

export type Expected = readonly [tag: string, ranks: ReadonlyArray<number>, message: RegExp]

export const raised = "UserExceptionWithTraceback"
export const late = "CollectiveTimeoutError"

interface Play {
  readonly python: string
  readonly script: string
  readonly flags: string
  readonly faults: Record<string, Expected>
  /** A last attempt, which exits with 0. */
  readonly last?: string
}

/** One job plays the script's faults, one in each attempt, and each must get its verdict. */
export const play = async ({ faults, flags, last, python, script }: Play) => {
  const cwd = workspace()
  const names = [...Object.keys(faults), ...(last === undefined ? [] : [last])]
  const options = `--run-dir=run --restart-backoff=off --max-restarts=${names.length - 1} ${flags}`.trim().split(" ")
  const env = { PYTHON_EXEC: python, HF_HUB_OFFLINE: "1", GLOO_SOCKET_IFNAME: "lo" }
  const { code, stderr } = await regroup([...options, script, ...names], { cwd, env }).finished
  const run = join(cwd, "run")
  const { attempts } = readResult(run)
  for (const [index, [name, [_tag, ranks, message]]] of Object.entries(faults).entries()) {
    expect.soft(attempts[index]?.failure, name).toMatchObject({ _tag, ranks, message: expect.stringMatching(message) })
  }
  expect(code, stderr.slice(-3000)).toBe(last === undefined ? 1 : 0)
  const events = readEvents(run)
  expect(events.filter(({ topic }) => topic === "probe")).toEqual([])
  const of = (name: string) => events.filter(({ attempt }) => attempt === names.indexOf(name))
  return {
    verdict: stderr.slice(stderr.lastIndexOf("regroup: the job failed")),
    outcome: (name: string) => of(name).find(({ _tag }) => _tag === "AttemptDecided").verdict.outcome,
    warnings: (name: string) => of(name).filter(({ level, topic }) => level === "warning" && topic !== "teardown"),
    stack: (name: string, rank: number) =>
      readFileSync(join(run, `attempt_${names.indexOf(name)}/${rank}/stack.txt`), "utf8")
  }
}
