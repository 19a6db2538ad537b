import { readFileSync } from "node:fs"
import { createServer } from "node:net"
import { join } from "node:path"
import { describe, expect, it, onTestFinished } from "vitest"
import { startEtcd } from "../support/etcd.js"
import { regroup, root, workspace } from "../support/job.js"
import { reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

const doctor = (args: ReadonlyArray<string>, env: NodeJS.ProcessEnv = {}) =>
  regroup(["doctor", ...args], { cwd: workspace({ "bad.json": '{"version":"2.0"}' }), env }).finished

describe("regroup doctor", () => {
  it.skipIf(lacks("torch") || lacks("etcd"))("says what it found, and which etcd member is down", async () => {
    const { endpoint: up } = await startEtcd()
    const down = `127.0.0.1:${await reservePort()}`
    const { code, stdout } = await doctor(["--rdzv-backend", "etcd", "--rdzv-endpoint", `${up},${down}`])
    expect(stdout).toMatch(
      /^ok +Python .* is Python 3\.\d+.*\nok +PyTorch +\d.*gloo.*hangs can be seen\nok +Devices[\s\S]*ok +Ports.*\n\w+ +Address/m
    )
    expect(stdout).toMatch(new RegExp(`ok +etcd +${up} answers\nnote +etcd +${down}: .*nothing listens`))
    expect(code).toBe(0)
  })

  it.skipIf(lacks("python"))("says what would keep hangs from being seen", async () => {
    const standin = readFileSync(join(root, "test/hangs/standin.py"), "utf8")
    const torch = `
import os, sys, types, standin
standin.install(os.environ["VERSION"], **({} if "MOVED" in os.environ else {"_world": standin.world}))
torch = sys.modules["torch"]
torch.cuda = types.SimpleNamespace(device_count=lambda: 0)
torch.distributed = sys.modules["torch.distributed"] = types.SimpleNamespace(
    is_available=lambda: True, is_gloo_available=lambda: True, is_nccl_available=lambda: True)`
    const PYTHONPATH = workspace({ "standin.py": standin, "torch.py": torch })
    const examine = async (env: NodeJS.ProcessEnv) =>
      (await doctor([], { PYTHONPATH, RANK: "0", WORLD_SIZE: "1", VERSION: "2.10.0", ...env })).stdout
    expect(await examine({ TORCH_FR_BUFFER_SIZE: "50", TORCH_NCCL_TRACE_BUFFER_SIZE: "0" })).toMatch(
      /hangs can be seen/
    )
    expect(await examine({ TORCH_NCCL_TRACE_BUFFER_SIZE: "0" })).toMatch(
      /note +Hangs +TORCH_NCCL_TRACE_BUFFER_SIZE=0 turns .* cannot be seen/
    )
    expect(await examine({ VERSION: "2.1.0" })).toMatch(/note +Hangs +torch 2.1.0 keeps no flight recorder/)
    expect(await examine({ MOVED: "1" })).toMatch(/note +Hangs +they cannot be seen .*_world/)
  })

  it("says what to fix, and exits with 1", async () => {
    const port = await reservePort()
    const holder = createServer()
    await new Promise<void>((resolve) => holder.listen(port, "127.0.0.1", resolve))
    onTestFinished(() => void holder.close())
    const { code, stdout } = await doctor(["--master-port", `${port}`, "--rank-table", "bad.json"], {
      PYTHON_EXEC: "/no/python"
    })
    expect(stdout).toMatch(/problem +Python +PYTHON_EXEC names \/no\/python.*\n +Correct PYTHON_EXEC/)
    expect(stdout).toMatch(/problem +Devices +bad.json: \$.version/)
    expect(stdout).toMatch(new RegExp(`problem +Ports +port ${port} cannot be used`))
    expect(code).toBe(1)
  })
})
