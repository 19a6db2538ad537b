/** Has a built package make a run folder with all that it can store. scripts/freeze.ts keeps that of each release. */
import { execFileSync, spawn } from "node:child_process"
import { once } from "node:events"
import { copyFileSync, cpSync, existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs"
import { tmpdir } from "node:os"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { python } from "../support/tools.js"

/** The path of each field, such as `.attempts[].failure.category`. */
const fieldsOf = (path: string, value: unknown): ReadonlyArray<string> => {
  if (Array.isArray(value)) return value.flatMap((item) => fieldsOf(`${path}[]`, item))
  if (typeof value !== "object" || value === null) return []
  return Object.entries(value).flatMap(([key, item]) => [`${path}.${key}`, ...fieldsOf(`${path}.${key}`, item)])
}

/** Puts `run` and its `train.py` in `target`. Gives the fields of the JSON that the commands print for that run. */
export const makeSampleRun = async (packageFolder: string, target: string): Promise<ReadonlyArray<string>> => {
  const cwd = mkdtempSync(join(tmpdir(), "regroup-test-"))
  const bin = join(packageFolder, "dist/cli/bin.js")
  const env = { PATH: process.env.PATH, PYTHON_EXEC: python, SLURM_JOB_ID: "4711" }
  const output = (...args: Array<string>) =>
    execFileSync(process.execPath, [bin, ...args], { cwd, env, encoding: "utf8", stdio: "pipe", timeout: 120_000 })
  const told = () =>
    readFileSync(join(cwd, "told.jsonl"), "utf8")
      .split("\n")
      .slice(0, -1)
      .map((line) => JSON.parse(line))
  const job = ["--nproc-per-node=2", "--max-restarts=1", "--run-dir=run", "--on-event=cat >> told.jsonl"]
  try {
    copyFileSync(new URL("probes/sample.py", import.meta.url), join(cwd, "train.py"))
    output(...job, "--on-nan=rollback", "train.py", "roll-back")

    const flags = ["--snapshot-overhead=100%", "--hang-warn=1s", "--shutdown-timeout=2s"]
    const child = spawn(process.execPath, [bin, ...job, ...flags, "train.py", "train"], {
      cwd,
      env,
      stdio: "ignore",
      timeout: 120_000
    })
    const closed = once(child, "close")
    const waitUntil = async (isDone: () => boolean) => {
      while (!isDone()) {
        if (child.exitCode !== null || child.signalCode !== null) throw new Error("The sample job ended before it hung")
        await sleep(20)
      }
    }
    const warnings = () => told().filter(({ event }) => event === "hang").length
    await waitUntil(() => existsSync(join(cwd, "hangs-1")))
    // A busy machine may have been warned of already.
    const earlier = warnings()
    await waitUntil(() => warnings() > earlier)
    child.kill("SIGTERM")
    await closed

    for (const name of ["run", "train.py"]) cpSync(join(cwd, name), join(target, name), { recursive: true })
    const fields = [
      ...["status", "checkpoints"].flatMap((name) => fieldsOf(`${name}: `, JSON.parse(output(name, "--json", "run")))),
      ...fieldsOf("runs: ", JSON.parse(output("runs", "--json", "."))),
      ...told().flatMap((news) => fieldsOf(`--on-event ${news.event}: `, news))
    ]
    // A rank that has raised may not have exited by the time of the verdict.
    return [...new Set(fields)].filter((field) => !field.endsWith(".failure.exitCode")).sort()
  } finally {
    rmSync(cwd, { recursive: true, force: true })
  }
}
