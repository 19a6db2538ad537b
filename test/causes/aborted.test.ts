import { readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { readResult, regroup, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

/** Rank 0 runs `waits`, while rank 1 fails. Gives what rank 0 wrote to its standard error. */
const casualty = async (waits: string, setUp = "") => {
  const script = `import os, signal, sys, regroup
signal.signal(signal.SIGTERM, lambda *_: None)
${setUp}
regroup.barrier()
if os.environ["RANK"] == "1":
    raise ValueError("bad batch")
${waits}
`
  const cwd = workspace({ "train.py": script })
  const args = ["--nproc-per-node=2", "--run-dir=run", "train.py"]
  const { code, stderr } = await regroup(args, { cwd, env: { GLOO_SOCKET_IFNAME: "lo" } }).finished
  expect(code, stderr).toBe(1)
  expect(readResult(join(cwd, "run")).attempts).toMatchObject([
    { failure: { ranks: [1], summary: "ValueError: bad batch" }, casualties: [0] }
  ])
  return readFileSync(join(cwd, "run/attempt_0/0/stderr.log"), "utf8")
}

const oneLine = /^regroup: rank 0 stops, as the collective was aborted: rank 1 .* ValueError: bad batch\n$/

describe.skipIf(lacks("python"))("a rank whose call is aborted by another's failure", () => {
  it("prints one line", async () => expect(await casualty("regroup.barrier()")).toMatch(oneLine))

  it.skipIf(lacks("torch"))("prints one line under torch's hook", async () => {
    const setUp = `import torch.distributed\ntorch.distributed.init_process_group("gloo")`
    expect(await casualty("regroup.barrier()", setUp)).toMatch(oneLine)
  })

  it("keeps its own hook", async () => {
    const setUp = `sys.excepthook = lambda _, error, __: print("own hook", error.tag, file=sys.stderr)`
    expect(await casualty("regroup.barrier()", setUp)).toBe("own hook CollectiveAbortedError\n")
  })

  it("can catch it, and other exceptions keep their traceback", async () => {
    const waits = `try:\n    regroup.barrier()\nexcept regroup.RegroupError as error:\n    raise KeyError(error.tag)`
    expect(await casualty(waits)).toMatch(/^Traceback.*\nKeyError: 'CollectiveAbortedError'\n$/s)
  })
})
