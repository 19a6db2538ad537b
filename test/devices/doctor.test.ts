import { createServer } from "node:net"
import { describe, expect, it, onTestFinished } from "vitest"
import { startEtcd } from "../support/etcd.js"
import { regroup, workspace } from "../support/job.js"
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
      /^ok +Python .* is Python 3\.\d+.*\nok +PyTorch +\d.*gloo.*\nok +Devices[\s\S]*ok +Ports.*\n\w+ +Address/m
    )
    expect(stdout).toMatch(new RegExp(`ok +etcd +${up} answers\nnote +etcd +${down}: .*nothing listens`))
    expect(code).toBe(0)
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
