import { cpSync, mkdirSync, symlinkSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { descendantsOf } from "../support/descendants.js"
import { bin, isAlive, root, start, until } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { project, said, script } from "./support.js"

const files = {
  "launches.py": script("launches.py"),
  "notebook.py": script("notebook.py"),
  "bitsandbytes.py": "",
  "driver.py": "import os; device = os.open('/dev/zero', os.O_RDWR)",
  // It spares the cases that do not need torch the import of it.
  "no-torch/torch.py": "raise ImportError"
}

const run = (args: ReadonlyArray<string>, { cwd = project(files), env = {}, torch = false } = {}) => {
  const PYTHONPATH = [join(root, "python"), ...(torch ? [] : [join(cwd, "no-torch")])].join(":")
  return start(python, args, { cwd, env: { PYTHONPATH, IPYTHONDIR: cwd, JUPYTER_DATA_DIR: cwd, ...env } })
}

const passes = async (...args: Parameters<typeof run>) => {
  const { code, stderr, stdout } = await run(...args).finished
  expect(code, stderr).toBe(0)
  return stdout
}

describe.skipIf(lacks("python"))("regroup.launch", () => {
  it("runs a closure with a queue on both backends, and returns the results", async () => {
    const stdout = await passes(["launches.py", "results"])
    const count = (line: string) => stdout.split(line).length - 1
    expect([count("héllo from 1"), count("a rank's handler"), count("the caller's handler")]).toEqual([2, 4, 1])
  })

  it("takes accelerate's parameters, and refuses bad ones", async () => {
    expect(await passes(["launches.py", "parameters"])).toContain("<0>a line")
  })

  it("fits three failures and a success in max_restarts=3", () => passes(["launches.py", "restarts"]))

  it("ends early with the culprit's traceback", () => passes(["launches.py", "failures"]))

  it("names the import that opened a device", () => passes(["launches.py", "devices"]))

  it.each(["SIGINT", "SIGKILL"] as const)("leaves no process when the caller gets %s", async (signal) => {
    const caller = run(["launches.py", "waits"])
    await caller.waitFor(/waiting[\s\S]*waiting/)
    const descendants = descendantsOf(caller.pid)
    caller.child.kill(signal)
    await until("the end of the launch", () => !descendants.some(isAlive))
    expect((await caller.finished).code).toBe(signal === "SIGINT" ? 0 : null)
  })

  it("finds the command on PATH, or says how to install it", async () => {
    const cwd = project(files)
    cpSync(join(root, "python/regroup"), join(cwd, "regroup"), { recursive: true })
    mkdirSync(join(cwd, "bin"))
    symlinkSync(process.execPath, join(cwd, "bin/node"))
    const options = { cwd, env: { PATH: join(cwd, "bin") } }
    expect((await run(["launches.py", "trivial"], options).finished).stderr).toContain(
      "build it in a clone with `npm run wheel`"
    )
    symlinkSync(bin, join(cwd, "bin/regroup"))
    await passes(["launches.py", "trivial"], options)
  })

  it.skipIf(lacks("torch"))("runs PyTorch, and raises an error that is also torch's", () =>
    passes(["launches.py", "torch_job"], { torch: true })
  )

  it.skipIf(lacks("jupyter"))("works in a Jupyter kernel, and an interrupt ends the workers", async () => {
    const [returned, failed, interrupted, again] = said(await passes(["notebook.py"]))
    expect(returned).toEqual({ text: expect.stringMatching(/rank 1 is \d+[\s\S]*\[40, 41\]$/), error: null })
    expect(failed.error).toMatch(/^ChildFailedError: work failed: rank 1 [\s\S]*raise ValueError\("bad batch"\)/)
    expect(interrupted.error).toMatch(/^KeyboardInterrupt/)
    const pids = [...interrupted.text.matchAll(/is (\d+)/g)].map((match) => Number(match[1]))
    expect(pids.map(isAlive)).toEqual([false, false])
    expect(again.text).toMatch(/\[50, 51\]$/)
  })
})
