import { describe, expect, it } from "@effect/vitest"
import { Effect, Redacted, Schema } from "effect"
import { Collective, HostedRendezvous, launch } from "effect-regroup"
import { regroup } from "../support/job.js"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"
import { lacks } from "../support/tools.js"

describe("launch on several nodes", () => {
  const twoNodes = <A, E>(worker: Effect.Effect<A, E, Collective>) =>
    Effect.gen(function* () {
      const endpoint = { host: "127.0.0.1", port: yield* Effect.promise(reservePort) }
      const node = (worldSize: number, nodeRank: number) => {
        const options = {
          jobId: "test",
          nodes: 2,
          endpoint,
          nodeRank,
          secret: Redacted.make("s"),
          nodeTimeout: 600_000
        }
        return Effect.either(launch(worker, { worldSize, restart: 1, rendezvous: HostedRendezvous.layer(options) }))
      }
      return yield* Effect.all([node(1, 0), node(2, 1)], { concurrency: 2 })
    })

  it.live("runs collectives across them, and gives each every rank's result", () =>
    Effect.gen(function* () {
      const large = "x".repeat(3_000_000)
      const worker = Effect.gen(function* () {
        const group = yield* Collective
        if (group.attempt === 0 && group.rank === 2) return yield* Effect.fail("once")
        const text = yield* group.broadcast(Schema.String, group.rank === 2 ? large : "", { root: 2 })
        const sum = yield* group.allReduce(group.rank + 1)
        return group.rank === 1 ? undefined : { sum, text }
      })
      const results = [{ sum: 6, text: large }, undefined, { sum: 6, text: large }]
      for (const node of yield* twoNodes(worker)) expect(yield* node).toEqual(results)
    })
  )

  it.live("gives each the same failure, cut to fit the store if it is huge", () =>
    Effect.gen(function* () {
      const worker = Effect.flatMap(Collective, (group) =>
        group.rank === 1 ? Effect.die(new Error(`begins ${"x".repeat(2_000_000)} ends`)) : group.barrier
      )
      const [first, second] = yield* Effect.flatMap(twoNodes(worker), Effect.forEach(Effect.flip))
      expect(first).toMatchObject({
        _tag: "UserExceptionWithTraceback",
        ranks: [1],
        message: expect.stringContaining("begins")
      })
      expect(JSON.stringify(first).length).toBeLessThan(300_000)
      expect(second).toEqual(first)
    })
  )
})

describe.skipIf(lacks("python"))("a rank that freezes on one of two nodes", () => {
  it("is warned of on both, and `regroup stacks` shows the ranks of a node with a folder of its own", async () => {
    const flags = ["--nnodes", "2", "--master-port", `${await reservePort()}`, "--node-timeout", "10m"]
    const script = `
import os, signal, time
import regroup
regroup.barrier()
if os.environ["RANK"] == "1":
    os.kill(os.getpid(), signal.SIGSTOP)
time.sleep(600)
`
    const { agent, cwd } = nodes([...flags, "--hang-warn", "2"], { "freeze.py": script })
    const agents = ["0", "1"].map((rank) => agent(["--node-rank", rank], { program: ["freeze.py"] }))
    await Promise.all(agents.map((each) => each.waitFor(/warning: .*1 ha\w+ shown no sign of life/)))
    expect(await regroup(["stacks", "run1"], { cwd }).finished).toMatchObject({
      code: 1,
      stdout: expect.stringContaining("rank 1 is stopped by a signal"),
      stderr: expect.stringContaining("Nothing came from rank 0")
    })
  })
})

const saver = `
import os, time
import regroup

env = os.environ
latest = regroup.latest_checkpoint()
step = latest.step if latest else 0
regroup.should_stop()
regroup.barrier()
print(f"up attempt={env['REGROUP_ATTEMPT']} rank={env['RANK']} world={env['WORLD_SIZE']} restarts=0 master=- pid={os.getpid()} from={step} .", flush=True)
while not regroup.broadcast(os.path.exists("finish")):
    step += 1
    if regroup.should_stop():
        with regroup.checkpoint(step) as folder:
            (folder / env["RANK"]).write_text("")
        print(f"saved attempt={env['REGROUP_ATTEMPT']} step={step} .", flush=True)
        break
    time.sleep(0.05)
`

describe.skipIf(lacks("python"))("checkpoints on several nodes", () => {
  const job = async (range: string) => {
    const rendezvous = [
      "--nnodes",
      range,
      "--rdzv-backend",
      "c10d",
      "--rdzv-endpoint",
      `127.0.0.1:${await reservePort()}`
    ]
    return nodes([...rendezvous, "--rdzv-conf", "last_call_timeout=0", "--node-timeout", "10m"], { "saver.py": saver })
  }

  it("are saved before the job grows, and before a pre-empted node leaves", async () => {
    const { agent, touch } = await job("1:2")
    const shared = { program: ["saver.py"], runDir: "run" }
    const first = agent([], shared)
    const resumesWhatItSaved = async (attempt: number) => {
      const [, step] = await first.waitFor(new RegExp(`saved attempt=${attempt} step=(\\d+) `))
      await first.up(attempt + 1)
      expect(first.output()).toMatch(new RegExp(`up attempt=${attempt + 1} .* from=${step} `))
    }
    await first.up(0)
    const second = agent([], shared)
    await resumesWhatItSaved(0)

    // As a scheduler does it: the rank and its agent alike.
    process.kill((await second.up(1)).pid, "SIGTERM")
    second.child.kill("SIGTERM")
    await resumesWhatItSaved(1)
    expect(await exitCodes([second])).toEqual([143])
    expect(first.result().status).toBe("running")
    touch("finish")
    expect(await exitCodes([first])).toEqual([0])
    expect(first.story()).toEqual(["0 resized", "1 resized", "2 succeeded"])
    expect(first.result().status).toBe("succeeded")
  })
})
