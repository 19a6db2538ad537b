import { chmodSync, existsSync, readFileSync, writeFileSync } from "node:fs"
import { delimiter, join } from "node:path"
import { describe, expect, it } from "vitest"
import { bin, readResult, regroup, start, until, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"
import { signalTree } from "./signalTree.js"
import { planOf, words } from "./support.js"

/** Job 7 of a Slurm whose commands are the given shell scripts. Each notes its call. */
const allocation = (files: Record<string, string>, commands: Record<string, string> = {}) => {
  const cwd = workspace({ calls: "", ...files })
  for (const [name, script] of Object.entries({ scontrol: "", ...commands })) {
    writeFileSync(join(cwd, name), `#!/bin/sh\necho "${name} $*" >> calls\n${script}\n`)
    chmodSync(join(cwd, name), 0o755)
  }
  const env = { SLURM_JOB_ID: "7", PATH: `${cwd}${delimiter}${process.env.PATH}` }
  const lines = (name: string) => readFileSync(join(cwd, name), "utf8").split("\n").filter(Boolean)
  const run = (line: string, more: NodeJS.ProcessEnv = {}) =>
    regroup(words(`--run-dir run ${line}`), { cwd, env: { ...env, ...more } })
  return { cwd, lines, run }
}

const sleeper = { "job.sh": "touch up; echo up; exec sleep 1000" }

/** It crashes once, so that its ranks are warm, and after a requeue it makes one more step. */
const steps = `
import os, random, time, regroup
if os.environ["REGROUP_ATTEMPT"] == "0":
    raise ValueError("bad batch")
generator = random.Random(0)
for step in regroup.steps(10**6, {"generator": generator}):
    regroup.barrier()
    time.sleep(0.02)
    if os.environ["RANK"] == "0":
        with open("steps", "a") as file:
            file.write(f"{step}\\n")
    if "SLURM_RESTART_COUNT" in os.environ:
        break
`

describe("--stop-on", () => {
  it.skipIf(lacks("python"))("saves and requeues with no step lost, though every process gets the signal", async () => {
    const { cwd, lines, run } = allocation({ "job.py": steps, steps: "" })
    const line = "--nproc-per-node 2 --max-restarts 1 --warm on --stop-on SIGUSR1 --requeue job.py"
    const job = run(line)
    await until(job.output, () => lines("steps").length > 2)
    signalTree(job.pid, "SIGUSR1")
    expect(await job.finished).toMatchObject({ code: 143, stderr: expect.stringContaining("got SIGUSR1, which") })
    expect(lines("calls")).toEqual(["scontrol requeue 7"])
    expect(readResult(join(cwd, "run")).attempts[1]).toMatchObject({ outcome: "interrupted", warm: true })

    const made = lines("steps").length
    expect((await run(line, { SLURM_RESTART_COUNT: "1" }).finished).code).toBe(0)
    expect(lines("steps")).toEqual(Array.from({ length: made + 1 }, (_, step) => `${step}`))
    expect(lines("calls")).toHaveLength(1)
  })

  it.each(["SIGUSR1", "SIGUSR2"] as const)("gives a Node rank only SIGTERM for %s", async (signal) => {
    const worker = `process.on("SIGTERM", () => { console.log("saved"); process.exit() })
setInterval(() => {}, 1000); console.log("up")`
    const { lines, run } = allocation({ "job.mjs": worker }, { scontrol: "echo Access denied; exit 1" })
    const job = run(`--stop-on ${signal} --requeue job.mjs`, { SLURM_ARRAY_JOB_ID: "5", SLURM_ARRAY_TASK_ID: "2" })
    await job.waitFor(/^up/m)
    signalTree(job.pid, signal)
    const { code, stderr, stdout } = await job.finished
    expect([code, stdout, lines("calls")]).toEqual([143, "up\nsaved\n", ["scontrol requeue 5_2"]])
    expect(stderr).toContain("the job was not requeued: Access denied")
    expect(stderr).not.toContain("Debugger")
  })
})

describe("--stop-before", () => {
  it("outlasts a busy controller, follows a limit that was raised, and requeues", async () => {
    const squeue = `case $(wc -l < calls) in
  1) echo Socket timed out; exit 1 ;;
  2|3) echo 1:00 ;;
  *) until [ -e up ]; do sleep 0.05; done; echo 0:50 ;;
esac`
    const { lines, run } = allocation(sleeper, { squeue })
    const { code, stderr } = await run("--stop-before 58s --requeue --no-python sh job.sh").finished
    expect(stderr).toMatch(/no effect until squeue gives the time limit \(Socket timed out\).*limit is within 58 s/s)
    expect([code, lines("calls")]).toEqual([143, [...Array(4).fill("squeue -h -j 7 -o %L"), "scontrol requeue 7"]])
  })

  it("does not requeue a job that would never get to run", async () => {
    const { lines, run } = allocation(sleeper, { squeue: "until [ -e up ]; do sleep 0.05; done; echo INVALID" })
    const { code, stderr } = await run("--stop-before 10m --requeue --no-python sh job.sh").finished
    expect([code, lines("calls")]).toEqual([143, ["squeue -h -j 7 -o %L"]])
    expect(stderr).toContain("not requeued, as --stop-before left it no time")
  })

  it("takes the limit from Slurm's variable, and does not requeue a job that was cancelled", async () => {
    const { lines, run } = allocation(sleeper, { squeue: "" })
    const inTwoMonths = `${Math.round(Date.now() / 1000) + 60 * 86_400}`
    const job = run("--stop-before 1m --stop-on SIGUSR1 --requeue --no-python sh job.sh", {
      SLURM_JOB_END_TIME: inTwoMonths
    })
    await job.waitFor(/^up/m)
    job.child.kill("SIGTERM")
    const { code, stderr } = await job.finished
    expect([code, lines("calls")]).toEqual([143, []])
    expect(stderr).not.toMatch(/--stop-before|Overflow/)
  })
})

describe("a set-up that would waste the night is warned of", () => {
  it.each([
    ["--signals-to-handle SIGTERM,SIGUSR1", { SLURM_JOB_ID: "7" }, "give --stop-on SIGUSR1"],
    ["--requeue", { SLURM_JOB_ID: "7" }, "no effect without --stop-on or --stop-before"],
    ["--requeue --stop-on SIGUSR1", {}, "this is no Slurm job"]
  ])("%s", (flags, env, warning) => {
    expect(planOf(`${flags} -m train`, env).warnings).toEqual([expect.stringContaining(warning)])
  })

  it.skipIf(!existsSync("/proc/self/exe")).each([
    ["", true],
    ["exec", false]
  ])("a task that is a script with `%s regroup`", async (exec, warned) => {
    const cwd = workspace({ task: `#!/bin/sh\nSLURM_TASK_PID=$$ ${exec} "$@"\nexit $?\n` })
    chmodSync(join(cwd, "task"), 0o755)
    const env = { SLURM_JOB_ID: "7", SLURM_STEP_ID: "0" }
    const { code, stderr } = await start("./task", [process.execPath, bin, "--no-python", "true"], { cwd, env })
      .finished
    expect([code, stderr.includes("Start it with exec")]).toEqual([0, warned])
  })
})
