import { existsSync, readdirSync, readFileSync, truncateSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { build } from "esbuild"
import { describe, expect, it } from "vitest"
import { bin, readEvents, readResult, regroup, root, start, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { killSaves } from "./kills/harness.js"

const preamble = `
import os, signal, sys, time, regroup
rank, attempt = int(os.environ["RANK"]), int(os.environ["REGROUP_ATTEMPT"])
latest = regroup.latest_checkpoint()
done = latest.step if latest else 0
def save(step, **options):
    with regroup.checkpoint(step, **options) as folder:
        (folder / f"shard-{rank}").write_text(f"step {step}")
`

const project = (script: string) => {
  const cwd = workspace({ "train.py": preamble + script })
  const run = (...flags: Array<string>) =>
    regroup(["--nproc-per-node=2", "--run-dir=run", "--restart-backoff=off", ...flags, "train.py"], { cwd })
  const list = (...flags: Array<string>) => regroup(["checkpoints", ...flags, "run"], { cwd }).finished
  const events = (tag: string) => readEvents(join(cwd, "run")).filter(({ _tag }) => _tag === tag)
  return { cwd, run, list, events, stored: (...path: Array<string>) => join(cwd, "run/checkpoints", ...path) }
}

describe.skipIf(lacks("python"))("checkpoints under the command", () => {
  it("resume a finished run, skip damage, refuse a corrupt index, and are rebuilt", async () => {
    const { list, run, stored, cwd } = project(`
print("from", done, latest and latest.metrics)
save(done + 1, metrics={"loss": float("nan")})
save(done + 2, metrics={"loss": 0.5}, ranks=[1])
`)
    const first = await run("--checkpoint-hashes").finished
    expect(first).toMatchObject({ code: 0, stdout: "from 0 None\nfrom 0 None\n" })
    expect(first.stderr).toContain("rank 0 is not among the writers [1]: its files are not saved")
    writeFileSync(stored("000002-step-2/shard-1"), "step X")
    expect((await list("--hashes")).stdout).toBe(
      "000001-step-1  latest     loss=NaN\n000002-step-2  damaged    shard-1 does not match its SHA-256\n"
    )

    const second = await run("--keep-checkpoints=1").finished
    expect(second.stdout).toBe("from 1 {'loss': nan}\n".repeat(2))
    expect(second.stderr).toMatch(/skipping the checkpoint in \S+000002-step-2: shard-1 does not match/)
    expect(readdirSync(stored()).sort()).toEqual(["000002-step-2", "000004-step-3", "index.jsonl"])

    truncateSync(stored("index.jsonl"), 5)
    const third = await run("--max-restarts=3").finished
    expect(third).toMatchObject({ code: 1, stdout: "" })
    expect(readResult(join(cwd, "run")).attempts.slice(2)).toMatchObject([
      { failure: { _tag: "CheckpointManagerInitializationError" } }
    ])
    expect(await list()).toMatchObject({ code: 2, stderr: expect.stringContaining("checkpoints --rebuild") })
    expect(JSON.parse((await list("--rebuild", "--json")).stdout).checkpoints).toMatchObject([{ step: 2 }, { step: 3 }])
    expect((await run().finished).stdout).toContain("from 3 {'loss': 0.5}")
  })

  it("count failures from one job to the next, and roll back", async () => {
    const { run, stored } = project(`
if done == 0:
    save(1)
    save(2)
assert done == 1, "the loss is NaN"
`)
    expect((await run("--max-restarts=2").finished).stderr).toMatch(
      /2 attempts in a row have failed from the\s+checkpoint/
    )
    expect(await run("--max-restarts=1", "--rollback-after=3").finished).toMatchObject({ code: 0 })
    expect(existsSync(stored("set-aside/000002-step-2/shard-0"))).toBe(true)
  })

  it("blame the writer that raised, and not those that waited for it", async () => {
    const { run, cwd, events } = project(`
with regroup.checkpoint(1):
    if rank == 1:
        time.sleep(0.2)
        raise ValueError("bad tensor")
`)
    await run().finished
    expect(readResult(join(cwd, "run")).attempts).toMatchObject([
      { failure: { ranks: [1], summary: "ValueError: bad tensor" }, casualties: [0] }
    ])
    expect(events("CheckpointCommitted")).toEqual([])
  })

  it("lose nothing to a few seeded kills", () => {
    const { faults, kills } = killSaves(workspace(), 8, 3)
    expect(faults).toEqual([])
    expect([...kills.keys()].join()).toMatch(/writer.*supervisor|supervisor.*writer/)
  })

  it.skipIf(lacks("mounts"))("survive a disk that fills up under a writer, or under the commit", async () => {
    const { cwd } = project(`
def fill(file):
    with open(file, "wb", buffering=0) as out:
        while True:
            out.write(bytes(4096))
if done == 0:
    save(1)
    try:
        with regroup.checkpoint(2) as folder:
            if rank == 1:
                fill(folder / "huge")
    except (OSError, regroup.RegroupError) as error:
        print(rank, error)
    regroup.barrier()
    save(3)
    with regroup.checkpoint(4) as folder:
        try:
            fill(folder / f"huge-{rank}")
        except OSError:
            pass
print("from", done)
save(5)
`)
    const job = `"$0" "$1" --nproc-per-node=2 --run-dir=run --checkpoint-dir=small --max-restarts=1 train.py`
    const script = `mkdir small && mount -t tmpfs -o size=256k tmpfs small && ${job} && ls -A small`
    const { code, stdout } = await start("unshare", ["-Urm", "sh", "-c", script, process.execPath, bin], { cwd })
      .finished
    expect(stdout).toContain("1 [Errno 28] No space left on device")
    expect(stdout).toContain("0 the checkpoint of step 2 was not saved: rank 1 failed with OSError: [Errno 28]")
    expect(stdout).toContain("from 3\n000001-step-1\n000002-step-3\n000003-step-5\nindex.jsonl\n")
    expect(code).toBe(0)
    expect(readResult(join(cwd, "run")).attempts[0].failure).toMatchObject({
      _tag: "CheckpointWriteError",
      message: expect.stringContaining("ENOSPC")
    })
  })

  it("act as a group of one outside the launcher", async () => {
    const cwd = workspace({
      "alone.py": `
import os, signal, regroup
assert regroup.latest_checkpoint() is None and not regroup.should_stop()
os.kill(os.getpid(), signal.SIGTERM)
assert regroup.should_stop()
with regroup.checkpoint(3) as folder:
    (folder / "weights").write_text("kept")
print((regroup.latest_checkpoint().path / "weights").read_text())
`
    })
    const ended = await start(python, ["alone.py"], { cwd, env: { PYTHONPATH: join(root, "python") } }).finished
    expect(ended).toMatchObject({ code: 0, stdout: "kept\n", stderr: expect.stringContaining("not under regroup") })
  })
})

describe.skipIf(lacks("python"))("pre-emption", () => {
  const loop = `
for step in range(done + 1, 10**9):
    time.sleep(0.002 + 0.002 * rank)
    if regroup.should_stop():
        save(step)
        print("stopped at", step)
        break
    if step == done + 1:
        print("running", os.getpid())
`
  const effectLoop = `
import { Effect } from "effect"
import { Checkpoints, runWorker } from "effect-regroup"
runWorker(Effect.gen(function* () {
  const checkpoints = yield* Checkpoints
  for (let step = 1; ; step++) {
    yield* Effect.sleep(2)
    if (yield* checkpoints.shouldStop) {
      yield* checkpoints.save({ step }, (folder) => folder.write(process.env.RANK, "state"))
      return console.log("stopped at", step)
    }
    if (step === 1) console.log("running", process.pid)
  }
}))`

  const preempt = async (cwd: string, job: ReturnType<typeof regroup>, whom: string) => {
    const [, ...ranks] = (await job.waitFor(/running (\d+)\n.*running (\d+)\n/s)).map(Number)
    const pids = { "the supervisor": [job.pid], "one rank": [ranks[1]], "every process": [...ranks, job.pid] }[whom]
    for (const pid of pids ?? []) process.kill(pid, "SIGTERM")
    const { code, stdout } = await job.finished
    const [{ step }] = readEvents(join(cwd, "run")).filter(({ _tag }) => _tag === "CheckpointCommitted")
    expect(stdout.match(/stopped at \d+/g)).toEqual(Array(2).fill(`stopped at ${step}`))
    expect(code).toBe(143)
    expect(readResult(join(cwd, "run"))).toMatchObject({ status: "interrupted", attempts: [{ failure: null }] })
  }

  it.each(["the supervisor", "one rank", "every process"])("saves at one step when %s gets SIGTERM", async (whom) => {
    const { cwd, run } = project(loop)
    await preempt(cwd, run("--max-restarts=3"), whom)
  })

  it("lets a lone writer finish, however the ranks that have stopped end", async () => {
    const { cwd, run, events } = project(`
print("running", rank, regroup.should_stop())
while not regroup.should_stop():
    time.sleep(0.01)
if rank > 0:
    sys.exit(143 if rank == 1 else 1 / 0)
with regroup.checkpoint(1, ranks=[0]):
    os.kill(os.getpid(), signal.SIGTERM)
    while not os.path.exists("go"):
        time.sleep(0.01)
sys.exit(143)
`)
    const job = run("--nproc-per-node=3")
    await job.waitFor(/(running \d False.*){3}/s)
    process.kill(job.pid, "SIGTERM")
    await job.waitFor(/while stopping, rank 2 .*ZeroDivisionError/)
    writeFileSync(join(cwd, "go"), "")
    expect((await job.finished).code).toBe(143)
    expect(events("CheckpointCommitted")).toHaveLength(1)
  })

  it("does the same for Effect workers", async () => {
    const cwd = workspace()
    const alias = { "effect-regroup": join(root, "src/index.ts") }
    const stdin = { contents: effectLoop, resolveDir: root }
    await build({ stdin, alias, outfile: join(cwd, "worker.mjs"), bundle: true, platform: "node", format: "esm" })
    const flags = ["--nproc-per-node=2", "--run-dir=run", "--no-python"]
    await preempt(cwd, regroup([...flags, process.execPath, "worker.mjs"], { cwd }), "one rank")
  })

  it("does not delay a restart, even by a rank that is stuck where no handler can run", async () => {
    const { cwd, run, events } = project(`
regroup.should_stop()
regroup.barrier()
if attempt == 0 and rank == 0:
    open("stuck", "w").close()
    sum(range(10**15))
while not os.path.exists("stuck"):
    time.sleep(0.01)
assert attempt == 1
`)
    expect(await run("--max-restarts=1", "--shutdown-timeout=1h").finished).toMatchObject({ code: 0 })
    expect(events("CheckpointCommitted")).toEqual([])
    expect(readResult(join(cwd, "run")).attempts).toHaveLength(2)
  })

  it("leaves the script's own handler its turn in a teardown, where should_stop is false", async () => {
    const { cwd, run } = project(`
regroup.should_stop()
def goodbye(*_):
    open("goodbye", "w").write(str(regroup.should_stop()))
    os._exit(0)
if rank == 0:
    signal.signal(signal.SIGTERM, goodbye)
regroup.should_stop()
regroup.barrier()
assert rank == 0
time.sleep(3600)
`)
    expect(await run().finished).toMatchObject({ code: 1 })
    expect(readFileSync(join(cwd, "goodbye"), "utf8")).toBe("False")
  })
})
