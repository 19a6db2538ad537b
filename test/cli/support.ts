import type { SpawnOptions } from "node:child_process"
import { join } from "node:path"
import * as Either from "effect/Either"
import { makePlan } from "../../src/programs/cli/run/plan.js"
import { split } from "../../src/programs/cli/run/split.js"
import { readResult, regroup, workspace } from "../support/job.js"

export const words = (line: string) => line.split(" ").filter(Boolean)

const plan = (line: string | ReadonlyArray<string>, env: Record<string, string>) =>
  Either.flatMap(split(typeof line === "string" ? words(line) : line), (given) =>
    makePlan(given, { PYTHON_EXEC: process.execPath, ...env }, new Date(0))
  )

/** The plan of a command line. `-m train` is a program that needs no file. */
export const planOf = (line: string | ReadonlyArray<string>, env: Record<string, string> = {}) =>
  Either.getOrThrowWith(plan(line, env), (error) => error)

export const refusalOf = (line: string | ReadonlyArray<string>, env: Record<string, string> = {}) =>
  Either.getOrThrowWith(Either.flip(plan(line, env)), () => new Error(`It was not refused: ${line}`)).message

/** Starts `job.py`, with its run folder in `run`. */
export const startScript = (script: string, flags: string, options: SpawnOptions = {}) => {
  const cwd = workspace({ "job.py": script })
  const runDir = join(cwd, "run")
  return { ...regroup(["--run-dir", "run", ...words(flags), "job.py"], { ...options, cwd }), cwd, runDir }
}

/** Runs `job.py` to its end. `verdict` is all from Regroup's last message on. */
export const runScript = async (script: string, flags: string, options: SpawnOptions = {}) => {
  const job = startScript(script, flags, options)
  const finished = await job.finished
  const verdict = finished.stderr.slice(finished.stderr.lastIndexOf("\nregroup: ") + 1)
  return { ...job, ...finished, verdict, result: readResult(job.runDir) }
}
