import { execFileSync } from "node:child_process"
import { existsSync, readFileSync, writeFileSync } from "node:fs"
import { createServer } from "node:net"
import { join } from "node:path"
import { describe, expect, it, onTestFinished } from "vitest"
import { widthOf } from "../../src/programs/views/columns.js"
import type { JobEvent, ProgressRow } from "../../src/services/Journal.js"
import { ended, failed, raised, started } from "../journal/support.js"
import { bin, readEvents, readResult, regroup, start, until, workspace } from "../support/job.js"
import { deviceSource, lacks, python } from "../support/tools.js"
import { storedRun } from "./support.js"

const status = (cwd: string, ...args: Array<string>) => regroup(["status", ...args], { cwd }).finished

/** Fails once, then stands at step 5 until a file appears. */
const script = `
import os, time, regroup
rank, again = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
for step in range(1, 6):
    regroup.report({"loss": 1 / step, 'odd "name"\\\\ \\n# x': float("inf")}, step=step)
    regroup.barrier()
if not again and rank == 1:
    raise ValueError("bad batch")
with regroup.checkpoint(5) as folder:
    (folder / f"{rank}.txt").write_text("state")
while not os.path.exists("finish"):
    time.sleep(0.05)
`
const job = ["--nproc-per-node", "2", "--max-restarts", "1", "--warm", "off"]

const standing = (cwd: string) =>
  until("both ranks at step 5 with a checkpoint", async () => {
    const { code, stdout } = await status(cwd, "--json")
    const seen = code === 0 && JSON.parse(stdout)
    const isThere = (rank: { step: number; memoryBytes: number | null }) => rank.step === 5 && rank.memoryBytes !== null
    return seen?.checkpoint && seen.ranks.every(isThere) && seen
  })

describe.skipIf(lacks("python"))("a real job", () => {
  it("is shown live, scraped, and watched to its end", async () => {
    const cwd = workspace({ "train.py": script })
    const running = regroup([...job, "--metrics-port", "0", "train.py"], { cwd, env: { HF_TOKEN: "hunter2" } })
    const [, url] = await running.waitFor(/(http:\/\/127\.0\.0\.1:\d+)\/metrics/)
    const seen = await standing(cwd)
    expect(seen).toMatchObject({
      version: 1,
      status: "running",
      supervisor: "alive",
      activity: "training",
      attempts: [{ failure: { ranks: [1] } }, { failure: null }],
      ranks: [0, 1].map((rank) => ({
        rank,
        host: expect.any(String),
        operation: "barrier",
        ageSeconds: expect.any(Number),
        memoryBytes: expect.toSatisfy((bytes: number) => bytes > 5e6 && bytes < 1e9)
      })),
      metrics: [{ name: "loss", value: 0.2, step: 5 }, { value: "Infinity" }],
      checkpoint: { step: 5 }
    })

    const metrics = await (await fetch(`${url}/metrics`)).text()
    expect(metrics).toContain('regroup_failures_total{error="UserExceptionWithTraceback"} 1\n')
    expect(metrics).toContain('regroup_reported{name="odd \\"name\\"\\\\ \\n# x"} +Inf\n')
    expect(metrics).toMatch(/^regroup_rank_memory_bytes\{rank="1"\} [1-9]\d{6,}$/m)
    if (!lacks("promtool")) execFileSync("promtool", ["check", "metrics"], { input: metrics })
    expect(await (await fetch(`${url}/health`)).json()).toEqual({ runId: seen.runId, state: "running", attempt: 1 })
    expect((await fetch(`${url}/other`)).status).toBe(404)

    const watching = regroup(["status", "--watch"], { cwd })
    await watching.waitFor(/^running: training.* MEMORY .* \d+ MB /s)
    writeFileSync(join(cwd, "finish"), "")
    const { code, stderr } = await running.finished
    expect(code).toBe(0)
    expect(stderr).toMatch(/regroup: goodput [\d.]+% of .*starting .*\nregroup: the job succeeded after 1 restart/)
    expect((await watching.finished).stdout).toMatch(/succeeded: exit status 0[\s\S]*ValueError: bad batch/)
    const folder = join(cwd, /Logs: (\S+)\n$/.exec(stderr)?.[1] ?? "")
    expect(JSON.parse((await status(cwd, folder, "--json")).stdout)).toMatchObject({
      ...readResult(folder),
      supervisor: "exited"
    })
    expect(JSON.stringify([readResult(folder), readEvents(folder)])).not.toContain("hunter2")
  })

  it("keeps its folder to itself, is noticed when killed, and resumes", async () => {
    const cwd = workspace({ "train.py": script })
    const args = [...job, "--run-dir", ".regroup/run", "train.py"]
    const running = regroup(args, { cwd })
    const { runId } = await standing(cwd)
    expect(await regroup(args, { cwd }).finished).toMatchObject({
      code: 2,
      stderr: expect.stringContaining(`another job is running in this folder (process ${running.pid}`)
    })
    running.child.kill("SIGKILL")
    await running.finished
    expect((await status(cwd, "--watch")).stdout).toMatch(/^dead: the supervisor died without a verdict/)
    expect((await regroup(["--run-dir", ".regroup/run", "--no-python", "true"], { cwd }).finished).code).toBe(0)
    expect(readResult(join(cwd, ".regroup/run"))).toMatchObject({
      runId,
      exitCode: 0,
      attempts: [{ outcome: "failed" }, { outcome: "lost" }, { attempt: 2, outcome: "succeeded" }]
    })
  })

  it("is refused before it starts if its metrics port is taken", async () => {
    const taken = createServer().listen(0, "127.0.0.1")
    onTestFinished(() => void taken.close())
    const { port } = await until("a port", () => taken.address() as { port: number } | null)
    const cwd = workspace()
    const { code, stderr } = await regroup(["--metrics-port", `${port}`, "--no-python", "true"], { cwd }).finished
    expect([code, stderr]).toEqual([2, expect.stringMatching(/--metrics-port .* address already in use/)])
    expect(await status(cwd)).toMatchObject({ code: 2, stderr: expect.stringContaining("no run was found") })
  })

  it("has colours on a terminal, unless NO_COLOR is set", async () => {
    const folder = storedRun([
      { _tag: "JobStarted", runId: "r" },
      { _tag: "JobEnded", status: "succeeded" }
    ])
    const onTerminal = async (NO_COLOR: string) =>
      (
        await start(
          python,
          ["-c", "import pty, sys; pty.spawn(sys.argv[1:])", process.execPath, bin, "status", folder],
          { env: { NO_COLOR, TERM: "xterm" } }
        ).finished
      ).stdout
    expect(await onTerminal("")).toContain("\x1b[32msucceeded")
    expect(await onTerminal("1")).toMatch(/^succeeded: exit status 0/)
  })
})

it("fits 1,000 ranks, 300 failures and any text on one screen", async () => {
  const text = `\x1b[2J\x1b]0;title\x07${"故障".repeat(300)}`
  const nodes = Array.from({ length: 125 }, (_, n) => ({
    host: `node-${n}.${"example.".repeat(8)}test`,
    firstRank: n * 8,
    size: 8
  }))
  const row = (first: number, last: number, collective: number): ProgressRow => ({
    first,
    last,
    state: "running",
    step: 1e15,
    collective,
    operation: text,
    age: 5
  })
  const folder = storedRun([
    { _tag: "JobStarted", runId: "r" },
    ...Array.from({ length: 300 }, (_, n) => [started(n), failed(n, raised(n % 2, text)), ended(n)]).flat(),
    { _tag: "AttemptStarted", attempt: 300, worldSize: 1000, nodes } satisfies JobEvent,
    { _tag: "Progress", attempt: 300, ranks: [row(0, 616, 41), row(617, 617, 40), row(618, 999, 41)] }
  ])
  const { stdout } = await status(folder, folder)
  const lines = stdout.split("\n")
  expect(Math.max(...lines.map(widthOf))).toBeLessThanOrEqual(80)
  expect(lines.length).toBeLessThan(45)
  expect(stdout).not.toContain("\x1b")
  expect(stdout).toContain("296 × UserExceptionWithTraceback (ranks 0-1)")
  expect(stdout).toMatch(/^0-616 +78 hosts.*\n617 +node-77.*\n618-999 /m)
  expect(JSON.parse((await status(folder, folder, "--json")).stdout).ranks[617]).toMatchObject({ collective: 40 })
})

it("warns of damaged lines, and shows the checkpoint that replaced one set aside", async () => {
  const checkpoint = (step: number) => ({ attempt: 0, step, path: `${step}` })
  const folder = storedRun([
    { _tag: "JobStarted", runId: "r" },
    started(0),
    { _tag: "CheckpointCommitted", ...checkpoint(4), metrics: {}, bytes: 1, millis: 1 },
    { _tag: "CheckpointSetAside", ...checkpoint(4), failures: 2 },
    { _tag: "CheckpointResumed", ...checkpoint(3) }
  ])
  const file = join(folder, "events", "a.jsonl")
  const lines = readFileSync(file, "utf8").split("\n")
  const damage = ["\0\0\0", '{"version":1,"at":1,"_tag":"Reported","rank":"x"}']
  writeFileSync(file, `${lines.toSpliced(2, 0, ...damage).join("\r\n")}{"version":1,"at`)
  expect(JSON.parse((await status(folder, folder, "--json")).stdout)).toMatchObject({
    checkpoint: { step: 3 },
    warnings: [{ topic: "journal", message: expect.stringMatching(/^2 damaged lines .* line 3 of events\/a.jsonl/) }]
  })
})

it("says what is wrong with a folder that holds no run", async () => {
  const cwd = workspace({ "notes.txt": "" })
  expect(await status(cwd, "missing")).toMatchObject({ code: 2, stderr: "regroup: missing: no such folder.\n" })
  expect(await status(cwd, ".")).toMatchObject({ code: 2, stderr: expect.stringContaining("is not a run folder") })
})

it.skipIf(lacks("torch"))(
  "names the slow rank of an unchanged PyTorch script, and none while the job is even",
  async () => {
    const cwd = workspace({
      "train.py": `${deviceSource}
import os, time, torch, torch.distributed as dist
device = open_device()
dist.init_process_group(backend)
began = time.time()
state = torch.zeros(2)
while not state[1]:
    time.sleep(0.4 if state[0] and dist.get_rank() == 1 else 0.1)
    state = torch.tensor([time.time() - began > 13, os.path.exists("finish")], dtype=torch.float32, device=device)
    dist.all_reduce(state)
    if state[0] and not os.path.exists("uneven"):
        open("uneven", "w").close()
dist.destroy_process_group()
`
    })
    const running = regroup(["--nproc-per-node", "3", "--run-dir", "run", "train.py"], { cwd })
    await running.waitFor(/rank 1 on \S+ is a straggler: the others spend \d+% of their time/)
    expect(existsSync(join(cwd, "uneven"))).toBe(true)
    const { ranks, stragglers } = JSON.parse((await status(cwd, "run", "--json")).stdout)
    expect(stragglers).toMatchObject([{ rank: 1 }])
    expect(ranks[0].collective).toBeGreaterThan(10)
    writeFileSync(join(cwd, "finish"), "")
    expect((await running.finished).stderr.match(/straggler/g)).toHaveLength(1)
  }
)
