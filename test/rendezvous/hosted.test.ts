import { chmodSync, mkdirSync, readdirSync, rmSync, statSync, writeFileSync } from "node:fs"
import { createServer } from "node:net"
import { hostname } from "node:os"
import { dirname, join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { describe, expect, it, onTestFinished } from "vitest"
import { isAlive, readEvents, readResult, until } from "../support/job.js"
import { exitCodes, nodes, reservePort } from "../support/nodes.js"

/** Far beyond any test's patience, so a test with it shows that no timeout was waited for. */
const patient = ["--node-timeout", "10m"]

const fixed = async (count: number, ...flags: Array<string>) => {
  const port = await reservePort()
  const job = nodes(["--nnodes", `${count}`, "--master-port", `${port}`, ...patient, ...flags])
  return {
    ...job,
    port,
    node: (rank: number, ...rest: Parameters<typeof job.agent>) =>
      job.agent(["--node-rank", `${rank}`, ...(rest[0] ?? [])], rest[1])
  }
}

/** Starts the first node and lets it train alone, so that it is the host and later nodes make the job grow. */
const elastic = async (range: string, ...flags: Array<string>) => {
  const endpoint = ["--rdzv-backend", "c10d", "--rdzv-endpoint", `127.0.0.1:${await reservePort()}`]
  return nodes(["--nnodes", range, ...endpoint, "--rdzv-conf", "last_call_timeout=0", ...patient, ...flags])
}

describe("a job of a fixed size", () => {
  it("has one attempt number, one budget and one verdict, with nodes of different sizes", async () => {
    const job = await fixed(3, "--max-restarts", "1")
    const agents = [job.node(2), job.node(1, ["--nproc-per-node", "2"]), job.node(0)] as const
    const [last, , first] = agents
    const before = await last.up(0)
    expect(before).toMatchObject({ rank: 3, world: 4, restarts: 0 })
    expect(await first.up(0)).toMatchObject({ rank: 0, master: before.master })
    expect(before.master).toBe(`127.0.0.1:${job.port}`)
    // Only a rank whose start the first node has heard of can be a casualty.
    const started = () => readEvents(join(job.cwd, "run2")).filter(({ _tag }) => _tag === "RankStarted")
    await until("the start of every rank", () => started().length === 4)
    job.touch("fail.0.3")
    expect(await last.up(1)).toMatchObject({ rank: 3, restarts: 1 })
    job.touch("fail.1.2")

    expect(await exitCodes(agents)).toEqual([1, 1, 1])
    const verdicts = agents.map((agent) =>
      agent.result().attempts.map(({ failure, casualties }: never) => ({ failure, casualties }))
    )
    expect(verdicts[0]).toMatchObject([
      { failure: { _tag: "WorkerExitedError", ranks: [3], code: 7 }, casualties: [0, 1, 2] },
      { failure: { _tag: "WorkerExitedError", ranks: [2], code: 7 } }
    ])
    for (const verdict of verdicts) expect(verdict).toEqual(verdicts[0])
    expect(statSync(join(job.cwd, "config/regroup/token")).mode & 0o777).toBe(0o600)
  })

  it("uses one run folder, waits for its last node, and can be run again with the attempts going on", async () => {
    const job = await fixed(2)
    job.touch("finish.1")
    const agents = [job.node(0, [], { runDir: null }), job.node(1, [], { runDir: null })] as const
    const { pid } = await agents[1].up(0)
    await until("the early rank's end", () => !isAlive(pid))
    await agents[0].up(0)
    expect(agents[1].child.exitCode).toBeNull()
    job.touch("finish")
    expect(await exitCodes(agents)).toEqual([0, 0])
    const runs = readdirSync(join(job.cwd, ".regroup")).filter((name) => !name.startsWith("."))
    expect(runs).toHaveLength(1)
    const runDir = join(job.cwd, ".regroup", `${runs[0]}`)
    expect(readResult(runDir)).toMatchObject({ status: "succeeded", attempts: [{ attempt: 0, worldSize: 2 }] })
    expect(readdirSync(join(runDir, "events"))).toHaveLength(2)

    const again = [job.node(0, [], { runDir: "new" }), job.node(1, [], { runDir })]
    expect(await exitCodes(again)).toEqual([0, 0])
    expect(again[0]?.story()).toEqual(["1 succeeded"])
  })

  it("refuses nodes that do not fit by name, and then lists who came and who did not", async () => {
    const job = await fixed(3)
    const host = job.node(0)
    const refusals = [
      [job.node(1, [], { env: { REGROUP_TOKEN: "another" } }), /secret differs.*from REGROUP_TOKEN.*--no-auth/s],
      [job.node(1, ["--no-auth"]), /this node has --no-auth, and it has not/]
    ] as const
    await host.waitFor(/waiting at 127.0.0.1:\d+ until 3 nodes are ready/)
    const misfits = [
      [job.node(0), new RegExp(`node rank 0 is already held by ${hostname()} \\(pid ${host.pid}\\)`)],
      [job.node(1, ["--nnodes", "2"]), /its --nnodes is 2, and the job's is 3/],
      [job.node(1, ["--max-restarts", "5"]), /restart policy is --max-restarts 5.*job's is --max-restarts 0/]
    ] as const
    for (const [agent, reason] of [...refusals, ...misfits]) {
      expect(await agent.finished).toMatchObject({ code: 1, stderr: expect.stringMatching(reason) })
    }

    const late = job.node(2, ["--startup-timeout", "3"])
    expect(await exitCodes([host, late])).toEqual([1, 1])
    expect(host.result().failure).toEqual(late.result().failure)
    expect(host.result().failure.message).toMatch(
      /2 of the 3 nodes .* came: .*node rank 0.*node rank 2.*Missing: node rank 1\./
    )
  })

  it("says so when nothing hosts the store, or another program has its port", async () => {
    const job = await fixed(2)
    const lonely = job.node(1, ["--startup-timeout", "1"])
    expect((await lonely.finished).stderr).toMatch(/nothing listens there.*node rank 0, was not started/s)
    expect(lonely.result().failure._tag).toBe("WorkerGroupStartupTimeoutError")

    const other = createServer((socket) => socket.on("error", () => {}).end("HTTP/1.1 400\r\n\r\n")).listen(
      job.port,
      "127.0.0.1"
    )
    onTestFinished(() => void other.close())
    expect((await job.node(0).finished).stderr).toMatch(/its port is in use.*does not answer as a Regroup agent/s)
  })

  it("loses no node when all are suspended together, and ends when the host alone is", async () => {
    const job = await fixed(2, "--node-timeout", "3")
    const [host, other] = [job.node(0), job.node(1)]
    await Promise.all([host.up(0), other.up(0)])
    for (const signal of ["SIGSTOP", "SIGCONT"] as const) {
      for (const { child } of [host, other]) child.kill(signal)
      await sleep(signal === "SIGSTOP" ? 4000 : 1000)
    }
    expect([host.story(), other.story()]).toEqual([["0 null"], ["0 null"]])
    host.child.kill("SIGSTOP")
    expect(await other.finished).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/StoreLostError.*for 3 s.*etcd/s)
    })
  })

  it("takes a secret file as an editor saved it, but not one that others can read", async () => {
    const job = await fixed(2)
    const file = join(job.cwd, "config/regroup/token")
    mkdirSync(dirname(file), { recursive: true })
    writeFileSync(file, "\uFEFFwords\r\n")
    chmodSync(file, 0o644)
    expect(await job.node(0).finished).toMatchObject({ code: 1, stderr: expect.stringContaining(`chmod 600 ${file}`) })
    chmodSync(file, 0o600)
    job.touch("finish")
    expect(await exitCodes([job.node(0), job.node(1, [], { env: { REGROUP_TOKEN: "words" } })])).toEqual([0, 0])
  })

  it("counts the ranks of each role by themselves", async () => {
    const job = await fixed(3)
    const program = ["--no-python", "sh", "-c", "echo $RANK: $ROLE_NAME $ROLE_RANK of $ROLE_WORLD_SIZE"]
    const flags = [["--nproc-per-node", "2"], ["--role", "reader"], []]
    const finished = await Promise.all(flags.map((own, rank) => job.node(rank, own, { program }).finished))
    expect(finished.flatMap(({ stdout }) => stdout.trim().split("\n")).sort()).toEqual([
      "0: default 0 of 3",
      "1: default 1 of 3",
      "2: reader 0 of 1",
      "3: default 2 of 3"
    ])
  })

  it("stops every node when one is signalled", async () => {
    const job = await fixed(2, "--no-auth", "--max-restarts", "3")
    const agents = [job.node(0, ["--local-addr", "127.0.0.2"]), job.node(1)] as const
    expect((await agents[1].up(0)).master).toMatch(/^127.0.0.2:/)
    agents[1].child.kill("SIGTERM")
    expect(await exitCodes(agents)).toEqual([143, 143])
    expect(agents[0].story()).toEqual(["0 interrupted"])
  })
})

describe("an elastic job", () => {
  it("grows for free, keeps a spare, and fills a killed node's place without waiting for a timeout", async () => {
    const job = await elastic("1:3", "--max-restarts", "1")
    const a = job.agent()
    await a.up(0)
    const b = job.agent()
    await b.up(1)
    const c = job.agent()
    expect(await c.up(2)).toMatchObject({ rank: 2, world: 3, restarts: 0 })
    const spare = job.agent()
    await spare.waitFor(/waits as a spare/)
    const unused = job.agent()
    await unused.waitFor(/waits as a spare/)

    b.child.kill("SIGKILL")
    expect(await spare.up(3)).toMatchObject({ rank: 1, world: 3, restarts: 1 })
    expect(await c.up(3)).toMatchObject({ rank: 2 })
    expect(c.result().attempts[0].failure).toMatchObject({
      _tag: "NodeLostError",
      ranks: [1],
      node: `${hostname()} (pid ${b.pid})`
    })
    unused.child.kill("SIGTERM")
    expect(await exitCodes([unused])).toEqual([143])
    expect(unused.output().match(/waits as a spare/g)).toHaveLength(1)

    // No restart is left, and a node that is told to go needs none.
    spare.child.kill("SIGTERM")
    expect(await c.up(4)).toMatchObject({ rank: 1, world: 2, restarts: 1 })
    job.touch("finish")
    expect(await exitCodes([a, c, spare])).toEqual([0, 0, 143])
    for (const node of [a, c]) expect(node.output()).toContain("the job succeeded in attempt 4.")
    expect(a.story()).toEqual(["0 resized", "1 resized", "2 NodeLostError", "3 resized", "4 succeeded"])
  })

  it("ends when the host is killed, and points to etcd", async () => {
    const job = await elastic("1:2", "--max-restarts", "3")
    const host = job.agent()
    await host.up(0)
    const other = job.agent()
    const { pid } = await other.up(1)
    host.child.kill("SIGKILL")
    expect(await other.finished).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/StoreLostError.*--rdzv-backend etcd/s)
    })
    expect(isAlive(pid)).toBe(false)
  })

  it("goes on without a node whose device check fails, even the one that hosts the store", async () => {
    const job = await elastic("1:2")
    const host = job.agent(["--device-check", "test ! -e broken"])
    await host.up(0)
    job.touch("broken")
    const sound = job.agent()
    expect(await sound.up(2)).toMatchObject({ rank: 0, world: 1, restarts: 0 })
    const unsound = job.agent(["--device-check", "echo no gpu; false"])
    expect(await unsound.finished).toMatchObject({ code: 1, stderr: expect.stringMatching(/no gpu/) })
    await sound.up(4)
    rmSync(join(job.cwd, "broken"))
    job.touch("finish")
    expect(await exitCodes([sound, host])).toEqual([0, 1])
    expect(host.result().failure._tag).toBe("WorkerHealthCheckFailedError")
  })
})
