import { chmodSync, existsSync, readFileSync } from "node:fs"
import { delimiter, join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { readGpus, visibleEntries } from "../../src/layers/devices/nvidia.js"
import { isAlive, readResult, regroup, until, workspace } from "../support/job.js"

const row = (index: number, state = "P0", errors = "0") => `${index}, GPU-${index}abc, ${state}, ${errors}`
const lost = "Unable to determine the device handle for GPU1: 0000:0A:00.0: GPU is lost."
const report = (status: number, lines: ReadonlyArray<string>, visible?: string) =>
  readGpus({ status, output: lines.join("\n") }, visibleEntries(visible))

describe("reading nvidia-smi", () => {
  it.each([
    [undefined, 3],
    ["2,0", 2],
    ["GPU-1a", 1],
    ["0,7,1", 1],
    ["0,-1,1", 1],
    ["MIG-1234", undefined]
  ])("counts the GPUs that CUDA_VISIBLE_DEVICES=%s leaves", (variable, visible) => {
    expect(report(0, [row(0), row(1, "P8", "[N/A]"), row(2)], variable)).toEqual({
      visible,
      failure: undefined,
      warnings: []
    })
  })

  it("fails on a broken GPU, unless the job does not see it", () => {
    expect(report(15, [row(0), lost]).failure).toContain(lost)
    expect(report(15, [row(0), lost], "1").failure).toContain(lost)
    expect(report(15, [row(0), lost], "0").failure).toBeUndefined()
    expect(report(0, [row(0), row(1, "[GPU requires reset]")]).failure).toContain("requires reset")
    expect(report(0, [row(0), row(1, "[GPU requires reset]")], "0").failure).toBeUndefined()
  })

  it("takes a missing handle for proof only where other GPUs have answered, and the job's has not", () => {
    const noHandle = "Unable to determine the device handle for GPU0000:0A:00.0: Unknown Error"
    for (const visible of [undefined, "0"])
      expect(report(255, [noHandle], visible)).toMatchObject({
        failure: undefined,
        warnings: [expect.stringContaining(noHandle)]
      })
    expect(report(255, [row(0), noHandle], "0").failure).toBeUndefined()
    expect(report(255, [row(0), noHandle], "0,1").failure).toContain(noHandle)
    expect(report(255, [lost], "0").failure).toContain(lost)
  })

  it.each([
    [9, ["NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."]],
    [2, ['Field "pstate" is not a valid field to query.']],
    [0, ["<html>"]],
    [0, []],
    [0, [row(0, "P0", "3")]]
  ])("only warns of exit status %i with %j", (status, lines) => {
    expect(report(status, lines)).toMatchObject({ failure: undefined, warnings: [expect.any(String)] })
  })
})

describe("checks before each attempt", () => {
  const job = (args: ReadonlyArray<string>, nvidiaSmi?: string, env: NodeJS.ProcessEnv = {}) => {
    const cwd = workspace(nvidiaSmi === undefined ? {} : { "nvidia-smi": `#!/bin/sh\n${nvidiaSmi}\n` })
    if (nvidiaSmi !== undefined) chmodSync(join(cwd, "nvidia-smi"), 0o755)
    const running = regroup(["--run-dir", "run", ...args, "--no-python", "touch", "ran"], {
      cwd,
      env: { PATH: `${cwd}${delimiter}${process.env.PATH}`, CUDA_VISIBLE_DEVICES: undefined, ...env }
    })
    const failures = () => readResult(join(cwd, "run")).attempts.map((attempt: { failure: unknown }) => attempt.failure)
    const checker = async () =>
      Number(await until("the check", () => existsSync(join(cwd, "pid")) && readFileSync(join(cwd, "pid"), "utf8")))
    return { ...running, failures, checker, ran: () => existsSync(join(cwd, "ran")) }
  }

  it("a failed --device-check fails its attempt with the output, and runs again before the next", async () => {
    const run = job([
      "--max-restarts",
      "1",
      "--device-check",
      "test -e ok || { touch ok; echo link down >&2; exit 3; }"
    ])
    expect((await run.finished).code).toBe(0)
    expect(run.failures()).toMatchObject([
      { _tag: "WorkerHealthCheckFailedError", failure: "it ended with exit code 3\nlink down" },
      null
    ])
  })

  it("a check that hangs is ended at its deadline, with its children", async () => {
    const run = job(["--startup-timeout", "2", "--device-check", "sleep 100 & echo $! > pid; wait"])
    const { code, stderr } = await run.finished
    expect([code, run.ran()]).toEqual([1, false])
    expect(stderr).toMatch(/did not finish. The limit is 2 s: see --startup-timeout/)
    const pid = await run.checker()
    await until("the check to go", () => !isAlive(pid), 10_000)
  })

  it("a check does not outlive a killed launcher", async () => {
    const run = job(["--device-check", "sleep 100 & echo $! > pid; wait"])
    const pid = await run.checker()
    expect(isAlive(pid)).toBe(true)
    run.child.kill("SIGKILL")
    await until("the check to go", () => !isAlive(pid), 10_000)
  })

  it("a lost GPU fails the attempt", async () => {
    const run = job([], `echo '${lost}'; exit 15`)
    expect([(await run.finished).code, run.ran()]).toEqual([1, false])
    const failure = `${lost}\nIf the job does not use that GPU, pass --no-gpu-check`
    expect(run.failures()).toMatchObject([{ check: "nvidia-smi", failure, category: "hardware" }])
  })

  it("asking for more GPUs than are visible fails at once, whatever the budget", async () => {
    const args = ["--nproc-per-node", "3", "--max-restarts", "5"]
    const twoGpus = `echo '${row(0)}'; echo '${row(1)}'`
    const asked = job(args, twoGpus, { CUDA_VISIBLE_DEVICES: "0,1,2" })
    expect(await asked.finished).toMatchObject({ code: 1, stderr: expect.stringContaining("3 needed, 2 available") })
    expect([asked.failures(), asked.ran()]).toEqual([[], false])
    expect(await job(args, twoGpus).finished).toMatchObject({
      code: 0,
      stderr: expect.stringContaining("visible GPUs is 2")
    })
    expect((await job([...args, "--no-gpu-check"], twoGpus, { CUDA_VISIBLE_DEVICES: "0" }).finished).code).toBe(0)
  })
})
