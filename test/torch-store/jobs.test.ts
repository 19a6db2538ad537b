import { once } from "node:events"
import { createServer } from "node:net"
import { describe, expect, it, onTestFinished } from "vitest"
import { runScript } from "../cli/support.js"
import { startEtcd } from "../support/etcd.js"
import { regroup, workspace } from "../support/job.js"
import { nodes, reservePort } from "../support/nodes.js"
import { lacks, python } from "../support/tools.js"
import { playHabits } from "./habits.js"

it.skipIf(lacks("torch"))("scripts use the launcher's store or their own, on two nodes", () =>
  playHabits(python, [2, 1])
)

it.skipIf(lacks("python") || lacks("etcd"))("nodes that meet at etcd share one store", async () => {
  const count = `
import os, socket, struct
with socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])) as store:
    store.sendall(struct.pack("<BIBQcq", 0, 0x3C85F7CE, 4, 1, b"n", 1))
    print(*struct.unpack("<q", store.recv(8, socket.MSG_WAITALL)))`
  const { endpoint } = await startEtcd()
  const job = nodes(["--nnodes=2", "--rdzv-backend=etcd", `--rdzv-endpoint=${endpoint}`], { "count.py": count })
  const agents = [0, 1].map(() => job.agent([], { program: ["count.py"] }).finished)
  expect((await Promise.all(agents)).map(({ stdout }) => stdout).sort()).toEqual(["1\n", "2\n"])
})

describe.skipIf(lacks("python"))("on one node", () => {
  const look = `
import os, socket
def answers(host):
    with socket.socket() as client:
        return client.connect_ex((host, int(os.environ["MASTER_PORT"]))) == 0
print(os.environ["TORCHELASTIC_USE_AGENT_STORE"], answers("127.0.0.1"), answers("127.0.0.2"))`

  it("the store listens on one address, before a rank starts, and without the probe too", async () => {
    const { stdout } = await regroup(["--no-python", python, "-IS", "-c", look], { cwd: workspace() }).finished
    expect(stdout).toBe("True True False\n")
  })

  it("torchrun's variable leaves the port to rank 0", async () => {
    const { stdout } = await runScript(look, "", { env: { TORCH_DISABLE_SHARE_RDZV_TCP_STORE: "1" } })
    expect(stdout).toBe("False False False\n")
  })

  it("a port that is taken gets a warning, and stops no job", async () => {
    const port = await reservePort()
    const holder = createServer((socket) => socket.destroy()).listen(port, "127.0.0.1")
    onTestFinished(() => void holder.close())
    await once(holder, "listening")
    expect(await runScript(look, `--master-port ${port}`)).toMatchObject({
      code: 0,
      stdout: "False True False\n",
      stderr: expect.stringMatching(/warning: PyTorch's store cannot be served .*already in use.*left to rank 0/)
    })
  })
})

it.skipIf(lacks("torch"))("a rank that waits at a store of the script's own is seen to wait", async () => {
  const script = `
import os, time, torch.distributed as dist
os.environ["MASTER_PORT"] = "${await reservePort()}"
time.sleep(1000 * int(os.environ["RANK"]))
dist.init_process_group("gloo")`
  const { verdict } = await runScript(script, "--nproc-per-node 2 --warm on --init-timeout 1s")
  expect(verdict).toMatch(/rank 1\s+has\s+not\s+reached\s+init_process_group/)
})
