import { existsSync, mkdirSync, readdirSync, readFileSync, readlinkSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { descendantsOf } from "../support/descendants.js"
import { startEtcd } from "../support/etcd.js"
import { bin, isAlive, type Running, regroup, root, start, until, workspace } from "../support/job.js"
import { exitCodes, nodes } from "../support/nodes.js"
import { lacks, python } from "../support/tools.js"
import { eager } from "./support.js"

const counter = join(root, "test/snapshots/counter.py")
const flags = [...eager, "--nproc-per-node=2", "--run-dir=run"]

/** Waits until a rank has made some steps in the attempt. */
const running = async (job: Running, attempt: number, steps = 6) => {
  const pattern = `attempt ${attempt} rank (\\d+) of (\\d+) pid (\\d+) from (\\d+) made ${steps}\\.`
  const [rank, size, pid, from] = (await job.waitFor(new RegExp(pattern))).slice(1).map(Number)
  return { rank, size, pid, from }
}
const stepsMade = (job: Running) =>
  Math.max(
    ...[...job.output().matchAll(/from (\d+) made (\d+)\./g)].map(([, from, made]) => Number(from) + Number(made))
  )
const alone = (cwd: string, code: string) =>
  start(python, ["-c", `import regroup\n${code}`], { cwd, env: { PYTHONPATH: join(root, "python") } }).finished

describe.skipIf(lacks("python"))("regroup.steps", () => {
  it("is a plain range without the launcher, and checks its state there too", async () => {
    const cwd = workspace()
    expect((await alone(cwd, "print(list(regroup.steps(3, {})))")).stdout).toBe("[0, 1, 2]\n")
    expect((await alone(cwd, "regroup.steps(3, {'count': 3})")).stderr).toContain("'count' has no state_dict")
    expect((await alone(cwd, "regroup.steps(1e3, {})")).stderr).toContain("must be an int, not a float")
    expect((await alone(cwd, "regroup.load('.')")).stderr).toContain("holds no snapshot")
  })

  it("shows the steps lost, loses none to SIGTERM, and leaves a checkpoint that loads with no launcher", async () => {
    const cwd = workspace()
    const command = async (...args: Array<string>) => (await regroup(args, { cwd }).finished).stdout
    const job = regroup([...flags, "--max-restarts=1", counter, "--own"], { cwd })
    process.kill((await running(job, 0)).pid, "SIGKILL")
    const { from, pid } = await running(job, 1)
    expect(from).toBeGreaterThan(2)
    process.kill(pid, "SIGTERM")
    expect((await job.finished).code).toBe(143)
    expect(job.output()).not.toMatch(/ended with|warning/)

    const made = stepsMade(job)
    expect(await command("checkpoints", "run")).toMatch(new RegExp(`^000001-step-${made} +latest`))
    expect((await alone(cwd, "print(regroup.load('run', rank=1)['counter']['owner'])")).stdout).toBe("1\n")
    expect(await command(...flags, counter, "--own", `--steps=${made + 1}`)).toContain(`from ${made} made 1.`)
    const { attempts } = JSON.parse(await command("status", "--json", "run"))
    expect(attempts).toMatchObject([{ stepsLost: expect.any(Number) }, { stepsLost: 0 }, { stepsLost: null }])
    expect(await command("status", "run")).toMatch(/STEPS LOST.* 0 +interrupted/s)
    await command("report", "-o", "report.html", "run")
    expect(readFileSync(join(cwd, "report.html"), "utf8")).toContain("0 steps lost")
  })

  it("counts the steps that were redone in its closing goodput", async () => {
    const cwd = workspace({
      "job.py": `
import os, time, regroup
for step in regroup.steps(8, {}):
    time.sleep(0.02)
    if step == 6 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0": raise ValueError
`
    })
    const { stderr } = await regroup(["--snapshot-overhead=0.0001%", "--max-restarts=1", "job.py"], { cwd }).finished
    expect(stderr).toMatch(/regroup: goodput .*redoing lost steps/)
  })

  it("refuses a state that differs among the ranks at a new size, and carries one that does not", async () => {
    const cwd = workspace()
    const run = (folder: string, ranks: number, ...args: Array<string>) =>
      regroup([`--run-dir=${folder}`, `--nproc-per-node=${ranks}`, "--max-restarts=2", counter, ...args], { cwd })
        .finished
    await Promise.all([run("own", 3, "--own", "--steps=2"), run("alike", 3, "--steps=2")])
    const [refused, carried] = await Promise.all([run("own", 2, "--own", "--steps=4"), run("alike", 2, "--steps=4")])
    expect(refused).toMatchObject({ code: 1, stdout: "" })
    expect(refused.stderr.replace(/\s+/g, " ")).toContain(
      "'counter' in the snapshot of step 2 cannot be carried from 3 ranks to 2"
    )
    expect(carried.stdout).toMatch(/of 2 pid \d+ from 2 made 2/)
  })

  it("warns when the snapshot is past the loop's end", async () => {
    const cwd = workspace()
    const run = (steps: number) => regroup(["--run-dir=run", counter, `--steps=${steps}`], { cwd }).finished
    await run(3)
    const { code, stderr, stdout } = await run(2)
    expect({ code, stdout }).toEqual({ code: 0, stdout: "ended with 3\n" })
    expect(stderr).toContain("warning: the loop has 2 steps, but its state is now that of step 3")
  })

  it.skipIf(lacks("mounts"))("needs no room in /dev/shm, and no memory outlives a killed supervisor", async () => {
    const cwd = workspace()
    const small = [
      "-Urm",
      "sh",
      "-c",
      'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"',
      "sh",
      process.execPath,
      bin
    ]
    const job = start("unshare", [...small, ...flags, "--max-restarts=1", counter, "--megabytes=70"], { cwd })
    process.kill((await running(job, 0, 12)).pid, "SIGKILL")
    await running(job, 1, 2)
    expect(job.output()).toMatch(/resuming from the snapshot of step \d+, in memory/)
    expect(job.output()).not.toContain("warning")
    const holds = (pid: number) =>
      readdirSync(`/proc/${pid}/fd`).some(
        (fd) =>
          existsSync(`/proc/${pid}/fd/${fd}`) && readlinkSync(`/proc/${pid}/fd/${fd}`).startsWith("/memfd:regroup")
      )
    expect(holds(job.pid)).toBe(true)
    const processes = descendantsOf(job.pid)
    job.child.kill("SIGKILL")
    await until("the ranks to go", () => !processes.some(isAlive))
  })

  it.skipIf(lacks("mounts"))(
    "falls back to disk where the cgroup has no room, or a rank has its own PID namespace",
    async () => {
      const cwd = workspace({ "memory.max": "30000000", "memory.current": "0" })
      mkdirSync(join(cwd, "memory"))
      writeFileSync(join(cwd, "memory/memory.limit_in_bytes"), "30000000")
      writeFileSync(join(cwd, "memory/memory.usage_in_bytes"), "0")
      const limited = ["-Urm", "sh", "-c", 'mount --bind . /sys/fs/cgroup && exec "$@"', "sh", process.execPath, bin]
      const contained = ["--no-python", "unshare", "-Urpf", "--mount-proc", "--kill-child", python, "-u", counter]
      for (const [begin, reason] of [
        [
          () => start("unshare", [...limited, ...flags, "--max-restarts=1", counter, "--megabytes=8"], { cwd }),
          "they need 33 MB of memory on"
        ],
        [
          () => regroup([...eager, "--run-dir=other", "--max-restarts=1", ...contained], { cwd }),
          "cannot share memory with the supervisor"
        ]
      ] as const) {
        const job = begin()
        await running(job, 0, 12)
        writeFileSync(join(cwd, "fail.0"), "")
        expect((await running(job, 1, 1)).from).toBeGreaterThan(0)
        job.child.kill("SIGTERM")
        await job.finished
        expect(job.output().match(/warning: snapshots go to disk.*/g)).toEqual([expect.stringContaining(reason)])
      }
    }
  )
})

describe.skipIf(lacks("python") || lacks("etcd"))("snapshots across nodes", () => {
  const cluster = async (more: Array<string>, ...args: Array<string>) => {
    const { endpoint } = await startEtcd()
    const meeting = [
      "--rdzv-backend=etcd",
      `--rdzv-endpoint=${endpoint}`,
      "--rdzv-id=job",
      "--rdzv-conf=last_call_timeout=0"
    ]
    const job = nodes([...eager, ...meeting, "--checkpoint-dir=stored", ...more])
    return { ...job, agent: (...own: Array<string>) => job.agent(own, { program: [counter, ...args] }) }
  }

  it("come from a surviving node's memory when one joins, and when the leader is lost", async () => {
    const { agent } = await cluster(["--nnodes=1:2", "--max-restarts=1"])
    const first = agent("--nproc-per-node=2")
    await running(first, 0)
    const second = agent()
    // On a busy machine the copy on the next node can be many steps old, as a slow copy rests for long.
    const grown = await running(second, 1, 40)
    expect(grown).toMatchObject({ rank: 2, size: 3 })
    expect(first.output()).toContain(`resuming from the snapshot of step ${grown.from}, in memory`)
    first.child.kill("SIGKILL")
    const shrunk = await running(second, 2)
    expect(shrunk.size).toBe(1)
    expect(second.output()).toContain(`resuming from the snapshot of step ${shrunk.from}, in memory`)
    expect(shrunk.from).toBeGreaterThan(grown.from + 2)
  })

  it("give a spare the lost node's own state from its copy, and are saved by a survivor when the job ends", async () => {
    const { agent, cwd } = await cluster(["--nnodes=2", "--max-restarts=1"], "--own", "--megabytes=3")
    const pair = [agent(), agent()]
    const ranks = await Promise.all(pair.map((each) => running(each, 0, 30)))
    const [leader, follower] = ranks[0].rank === 0 ? pair : pair.toReversed()
    const spare = agent()
    await spare.waitFor(/waits as a spare/)
    follower.child.kill("SIGKILL")
    const { from } = await running(spare, 1, 30)
    expect(leader.output()).toContain(`resuming from the snapshot of step ${from}, in memory`)
    expect(existsSync(join(cwd, "stored/index.jsonl"))).toBe(false)
    leader.child.kill("SIGKILL")
    expect(await exitCodes([spare])).toEqual([1])
    const { stdout } = await alone(
      cwd,
      "print(*(regroup.load('stored', rank=rank)['counter']['count'] for rank in (0, 1)))"
    )
    const counts = stdout.trim().split(" ").map(Number)
    expect(counts[0]).toBeGreaterThan(from)
    expect(counts[1]).toBe(counts[0])
  })
})
