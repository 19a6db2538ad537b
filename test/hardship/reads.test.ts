import { execFileSync } from "node:child_process"
import { rmSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { bin, regroup, start, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

const files = {
  "train.py": `
import os, time, regroup
print("up")
while not os.path.exists("go"):
    time.sleep(0.02)
regroup.report({}, step=1)
while os.environ.get("STAY"):
    time.sleep(1)
`,
  // Reads of the first result.json fail twice.
  "flaky.cjs": `
const fs = require("node:fs")
const { readFileSync } = fs
let failures = 2
fs.readFileSync = (path, ...rest) => {
  if (String(path).endsWith("result.json") && failures-- > 0) throw Object.assign(new Error("EIO"), { code: "EIO" })
  return readFileSync(path, ...rest)
}
`
}

describe.skipIf(lacks("python"))("a resumed job", () => {
  const args = ["--run-dir=run", "--shutdown-timeout=1", "train.py"]
  const earlierJob = async () => {
    const cwd = workspace({ ...files, go: "" })
    await regroup(args, { cwd }).finished
    return cwd
  }

  it("reads its run folder again after a passing error", async () => {
    const job = start(process.execPath, ["--require", "./flaky.cjs", bin, ...args], { cwd: await earlierJob() })
    expect(await job.finished).toMatchObject({ code: 0, stderr: expect.stringContaining("resuming") })
  })

  // To open a pipe that nobody writes to is a read that never returns.
  it.each(["its start", "its first report"])("warns of a read that stalls at %s, and hears SIGTERM", async (when) => {
    const cwd = await earlierJob()
    const stall = () => execFileSync("mkfifo", [join(cwd, "run/events/stalled.jsonl")])
    rmSync(join(cwd, "go"))
    if (when === "its start") stall()
    const job = regroup(args, { cwd, env: { STAY: "1" } })
    if (when !== "its start") await job.waitFor(/up/).then(stall)
    writeFileSync(join(cwd, "go"), "")
    await job.waitFor(/has not answered for 5 s, at \S+run/)
    job.child.kill("SIGTERM")
    const { code, signal } = await job.finished
    expect(code === 143 || signal === "SIGTERM").toBe(true)
  })
})
