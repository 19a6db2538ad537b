import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { startEtcd } from "../support/etcd.js"
import { isAlive, readEvents, until } from "../support/job.js"
import { type Agent, byRank, exitCodes, nodes } from "../support/nodes.js"
import { lacks } from "../support/tools.js"
import { type Host, network } from "./network.js"

/** DDP that saves every step, says when it has trained in an attempt, and hangs on request. */
const train = `
import os, time
import torch, torch.distributed as dist
import regroup

dist.init_process_group("gloo")
env, rank = os.environ, dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
latest = regroup.latest_checkpoint()
first = step = latest.step if latest else 0

def stuck_in_the_data_loader():
    time.sleep(3600)

while not regroup.should_stop():
    if os.path.exists(f"hang.{env['REGROUP_ATTEMPT']}.{rank}"):
        stuck_in_the_data_loader()
    model(torch.ones(2, 4)).sum().backward()
    step += 1
    with regroup.checkpoint(step) as folder:
        (folder / f"rank{rank}").write_text(env["REGROUP_ATTEMPT"])
    if step == first + 1:
        print(f"up attempt={env['REGROUP_ATTEMPT']} rank={rank} world={env['WORLD_SIZE']} restarts={env['TORCHELASTIC_RESTART_COUNT']}"
              f" master={env['MASTER_ADDR']}:{env['MASTER_PORT']} pid={os.getpid()} from={first} .", flush=True)
    done = torch.tensor(int(os.path.exists("finish")))
    dist.all_reduce(done)
    if done:
        break
    time.sleep(0.2)
del model
dist.destroy_process_group()
`
const ddp = { program: ["train.py"] }
const saving = ["--checkpoint-dir", "checkpoints", "--keep-checkpoints", "2", "--max-restarts", "5"]
const failure = (agent: Agent, attempt: number) =>
  agent.result().attempts.find((each: { attempt: number }) => each.attempt === attempt).failure

describe.skipIf(lacks("namespaces") || lacks("torch") || lacks("etcd"))("hosts in network namespaces", () => {
  it("train through a hang, a partition and a kill, with names that peers could not use", async () => {
    const ownName = (name: string) => (name === "a" ? "loopback" : name === "b" ? "nothing" : "address")
    const [a, b, c] = network(["a", "b", "c"], { ownName })
    const meeting = [
      "--nnodes",
      "1:3",
      "--rdzv-backend",
      "c10d",
      "--rdzv-endpoint",
      "a",
      "--rdzv-conf",
      "last_call_timeout=600"
    ]
    const job = nodes([...meeting, ...saving, "--node-timeout", "4", "--collective-timeout", "8"], {
      "train.py": train
    })
    const on = (host: Host) => job.agent([], { ...ddp, start: host.regroup })
    const [first, second, third] = [on(a), on(b), on(c)]
    await byRank([first, second, third], 0)
    expect((await second.up(0)).master).toMatch(/^10\.213\.0\.\d:/)

    const late = (await byRank([first, second, third], 0))[2]
    job.touch("hang.0.2")
    await byRank([first, second, third], 1)
    for (const agent of [first, second, third]) {
      expect(failure(agent, 0)).toMatchObject({ _tag: expect.stringMatching(/CollectiveTimeoutError$/), ranks: [2] })
    }
    const verdict = readEvents(join(job.cwd, "run1")).find(({ _tag }) => _tag === "AttemptDecided").verdict
    expect(verdict.outcome.stacks).toContainEqual({
      ranks: [2],
      stack: expect.stringContaining("stuck_in_the_data_loader")
    })
    expect(late.result().attempts[1].warm).toBe(true)

    const { pid, rank } = await second.up(1)
    b.cut()
    expect(await first.up(2)).toMatchObject({ world: 2, restarts: 2 })
    expect(isAlive(pid)).toBe(false)
    expect(failure(first, 1)).toMatchObject({ _tag: "NodeLostError", node: "b", ranks: [rank] })
    expect(await second.finished).toMatchObject({ code: 1, stderr: expect.stringMatching(/StoreLostError.*etcd/s) })

    await third.up(2)
    c.signal("SIGKILL")
    expect(await first.up(3)).toMatchObject({ rank: 0, world: 1 })
    expect(failure(first, 2)).toMatchObject({ _tag: "NodeLostError", node: "c" })
    expect(first.output()).toMatch(/attempt=3 .* from=[1-9]/)
    job.touch("finish")
    expect(await exitCodes([first])).toEqual([0])
  })

  it("train on while etcd loses its leader, and without a first node that is cut off until it is back", async () => {
    const [a, b, ...storeHosts] = network(["a", "b", "e1", "e2", "e3"])
    const { endpoint, members } = await startEtcd({ hosts: storeHosts })
    const leads = ({ running }: (typeof members)[number]) =>
      /became (\w+) at term \d+(?!.*became)/s.exec(running.output())?.[1] === "leader"
    const leader = members.findIndex(leads)
    // The agents talk to the member that is about to vanish.
    const endpoints = `${endpoint.split(",")[leader]},${endpoint}`
    const meeting = ["--nnodes", "1:2", "--rdzv-backend", "etcd", "--rdzv-endpoint", endpoints]
    const conf = ["--rdzv-conf", "last_call_timeout=600,store_timeout=600", "--node-timeout", "4"]
    const job = nodes([...meeting, ...conf, ...saving], { "train.py": train })
    const agents = [a, b].map((host) => Object.assign(job.agent([], { ...ddp, start: host.regroup }), { host }))
    const [first, second] = (await byRank(agents, 0)) as [(typeof agents)[number], (typeof agents)[number]]
    const commits = (runDir: string) =>
      readEvents(join(job.cwd, runDir)).filter(({ _tag }) => _tag === "CheckpointCommitted")
    const [firstDir, secondDir] = first.host === a ? ["run0", "run1"] : ["run1", "run0"]

    storeHosts[leader]?.cut()
    await until("a new leader of etcd", () => members.some((member, index) => index !== leader && leads(member)))
    const before = commits(firstDir).length
    await until("training for longer than the node timeout", () => commits(firstDir).length > before + 25)
    expect(second.story()).toEqual(["0 null"])

    const { pid } = await first.up(0)
    first.host.cut()
    expect(await second.up(1)).toMatchObject({ rank: 0, world: 1, restarts: 1 })
    expect(isAlive(pid)).toBe(false)
    first.host.heal()
    expect(await first.up(2)).toMatchObject({ rank: 1, world: 2, restarts: 1 })
    job.touch("finish")
    expect(await exitCodes(agents)).toEqual([0, 0])
    expect(failure(first, 0)).toEqual(failure(second, 0))
    expect(failure(first, 0)).toMatchObject({ _tag: "NodeLostError", node: first.host.name })
    // No step was committed twice, so the node that was cut off committed none after the other took over.
    const steps = [...commits(firstDir), ...commits(secondDir)].map(({ step }) => step)
    expect(steps).toEqual([...new Set(steps)].sort((x, y) => x - y))
  })
})
