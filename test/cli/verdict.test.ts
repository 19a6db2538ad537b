import { readFileSync } from "node:fs"
import { hostname } from "node:os"
import { join } from "node:path"
import * as FastCheck from "effect/FastCheck"
import { describe, expect, it } from "vitest"
import { UserExceptionWithTraceback } from "../../src/errors/worker.js"
import { plain, safeText } from "../../src/programs/views/terminal.js"
import { renderFailure } from "../../src/programs/views/verdict.js"
import { lacks } from "../support/tools.js"
import { runScript } from "./support.js"

/** Rank 1 does `fault` while the others sleep for longer than a test may take. */
const sleepers = (fault: string) => `
import ctypes, os, signal, sys, time
def train():
    ${fault}
train() if os.environ["RANK"] == "1" else time.sleep(1000)
`

describe.skipIf(lacks("python"))("the verdict", () => {
  it("on an exception is short and last, and reaches TORCHELASTIC_ERROR_FILE", async () => {
    const env = { TORCHELASTIC_ERROR_FILE: "out/error.json" }
    const job = await runScript(sleepers(`raise ValueError("bad batch")`), "--nproc-per-node 4", { env })
    expect(job.code).toBe(1)
    const lines = job.verdict.split("\n")
    expect([...lines.slice(0, 3), ...lines.slice(-6)]).toEqual([
      "regroup: the job failed (UserExceptionWithTraceback)",
      `  rank 1 on ${hostname()} failed with ValueError: bad batch`,
      "    Traceback (most recent call last):",
      expect.stringMatching(/job.py", line 4, in train$/),
      `        raise ValueError("bad batch")`,
      "    ValueError: bad batch",
      "  Casualties: ranks 0, 2-3",
      "  Logs: run/attempt_0/1",
      ""
    ])
    expect(job.result).toMatchObject({ status: "failed", exitCode: 1, attempts: [{ casualties: [0, 2, 3] }] })
    expect(JSON.parse(readFileSync(join(job.cwd, "out/error.json"), "utf8")).message).toEqual({
      message: "ValueError: bad batch",
      extraInfo: { py_callstack: expect.stringContaining("in train"), timestamp: expect.stringMatching(/^\d+$/) },
      errorCode: 1
    })
  })

  it.each([
    [
      "an exit code",
      `print("old", file=sys.stderr); print("no data"); sys.exit(3)`,
      /code 3.*\n {4}no data\n {4}old\n/s
    ],
    ["SIGKILL", "os.kill(os.getpid(), signal.SIGKILL)", /died of SIGKILL/],
    ["a segfault", "ctypes.string_at(0)", /died of SIGSEGV.*job.py", line 4,? in train/s]
  ])("on %s names the rank, and none that Regroup stopped", async (_, fault, evidence) => {
    const { code, result, verdict } = await runScript(sleepers(fault), "--nproc-per-node 3")
    expect(code).toBe(1)
    expect(verdict).toMatch(evidence)
    expect(verdict).not.toMatch(/memory|SIGTERM/i)
    expect(result.attempts).toMatchObject([{ failure: { _tag: "WorkerExitedError", ranks: [1] }, casualties: [0, 2] }])
  })

  it("on a bad import on all ranks shows it once", async () => {
    const { verdict } = await runScript("import no_such_module", "--nproc-per-node 4")
    expect(verdict).toContain(`ranks 0-3 on ${hostname()} failed with ModuleNotFoundError`)
    expect(verdict.match(/Traceback \(/g)).toHaveLength(1)
    expect(verdict).not.toContain("Casualties")
  })

  it("does not wait for a rank that is slow to stop", async () => {
    const script = `
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.environ["RANK"] == "0":
    open("deaf", "w").close()
    time.sleep(1000)
while not os.path.exists("deaf"):
    time.sleep(0.01)
raise SystemExit(4)`
    const { stderr } = await runScript(script, "--nproc-per-node 2 --shutdown-timeout 4")
    expect(stderr).toMatch(/attempt 0 failed: rank 1 .* code 4\nregroup: waiting .*--shutdown-timeout.*the job failed/s)
  })
})

it.skipIf(lacks("torch"))(
  "blames a culprit that closes its group and lingers, so that its peers exit first",
  async () => {
    const script = `
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() != 1:
    dist.all_reduce(torch.ones(1))
try:
    raise KeyError("the true cause")
finally:
    dist.destroy_process_group()
    time.sleep(1000 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else 1)
`
    const { result, stderr, verdict } = await runScript(script, "--nproc-per-node 3 --max-restarts 1 --warm on")
    const blamed = { failure: { _tag: "UserExceptionWithTraceback", ranks: [1] }, casualties: [0, 2] }
    expect(result.attempts, stderr).toMatchObject([blamed, blamed])
    expect(verdict).toContain("KeyError: 'the true cause'")
    expect(verdict).not.toContain("gloo")
  }
)

describe("a worker's text", () => {
  it("keeps its words, and loses its power over the terminal", () => {
    expect(safeText("\x1b[31mred\x1b[0m\t10%\r100%\r\n\x1b]0;title\x07\x9b2J\u202e")).toBe(
      "100%\n\\x1b]0;title\\x07\\x9b2J\\u202e"
    )
    expect(safeText("\x1b[1;31mröd\x1b[0m\t损失")).toBe("röd\t损失")
  })

  it("can neither lengthen a verdict nor forge a line of it", () => {
    const piece = FastCheck.constantFrom("\n", "\r", "\x1b[2J", "\x1b", "\x08", "\x85", "regroup: ok", "x".repeat(999))
    const text = FastCheck.array(piece, { size: "large" }).map((pieces) => pieces.join(""))
    FastCheck.assert(
      FastCheck.property(text, text, (summary, traceback) => {
        const error = new UserExceptionWithTraceback({ ranks: [1], host: summary, summary, traceback })
        const lines = renderFailure({ error, casualties: [0] }, "/logs", plain)
        expect(lines.length).toBeLessThan(30)
        for (const line of lines) expect(line).toMatch(/^ {2}\P{Cc}{1,600}$/u)
      }),
      { seed: 1 }
    )
  })
})
