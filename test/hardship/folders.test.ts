import { existsSync, readdirSync, readFileSync, renameSync, rmSync, statSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { bin, readResult, regroup, start, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

const preamble = `
import os, sys, time, regroup
rank, attempt = int(os.environ["RANK"]), int(os.environ["REGROUP_ATTEMPT"])
def save(step):
    with regroup.checkpoint(step) as folder:
        (folder / str(rank)).write_text(os.environ.get("NAME", "weights"))
def wait(name):
    print("waiting for", name)
    while not os.path.exists(name):
        time.sleep(0.02)
`

const project = (script: string) => {
  const cwd = workspace({ "train.py": preamble + script })
  return {
    cwd,
    touch: (name: string) => writeFileSync(join(cwd, name), ""),
    run: (flags: string, env: NodeJS.ProcessEnv = {}) =>
      regroup(["--restart-backoff=off", "--warm=off", ...flags.split(" "), "train.py"], { cwd, env })
  }
}

describe.skipIf(lacks("python"))("a checkpoint folder", () => {
  it("refuses a second job's saves by name, lets it read, and is free once the first is killed", async () => {
    const { cwd, run } = project(`
latest = regroup.latest_checkpoint()
print("from", latest and (latest.path / "0").read_text())
save(1)
if os.environ["NAME"] == "first":
    wait("ever")
`)
    const job = (NAME: string) => run(`--run-dir=${NAME} --checkpoint-dir=stored --max-restarts=3`, { NAME })
    const first = job("first")
    await first.waitFor(/waiting/)
    const second = await job("second").finished
    expect(second).toMatchObject({ code: 1, stdout: "from first\n" })
    expect(readResult(join(cwd, "second")).attempts).toMatchObject([
      { failure: { message: expect.stringContaining(`another job is saving there (process ${first.pid} on `) } }
    ])
    first.child.kill("SIGKILL")
    await first.finished
    expect(await job("third").finished).toMatchObject({ code: 0, stdout: "from first\n" })
    expect(readdirSync(join(cwd, "stored")).sort()).toEqual(["000001-step-1", "000002-step-1", "index.jsonl"])
  })

  it("ends its job if it is renamed, and the next job says what it has lost", async () => {
    const { cwd, run, touch } = project(`
print("from", regroup.latest_checkpoint())
if attempt == 0:
    save(20)
    wait("moved")
    save(21)
`)
    const flags = "--run-dir=run --checkpoint-dir=stored --max-restarts=3"
    const job = run(flags)
    await job.waitFor(/waiting/)
    renameSync(join(cwd, "stored"), join(cwd, "elsewhere"))
    touch("moved")
    expect(await job.finished).toMatchObject({ code: 1, stdout: "from None\nwaiting for moved\n" })
    expect(readResult(join(cwd, "run")).failure).toMatchObject({
      directory: join(cwd, "stored"),
      reason: expect.stringContaining("had reached the checkpoint of step 20")
    })
    expect(await run(flags).finished).toMatchObject({
      code: 0,
      stderr: expect.stringMatching(/step 20 is gone from \S+stored, so the job starts from nothing/)
    })
  })

  it("is not made anew if it goes between the resume and the first save, nor swapped in silence", async () => {
    const { cwd, run } = project(`
if regroup.latest_checkpoint():
    os.rename("stored", "elsewhere")
save(7)
`)
    const flags = "--run-dir=run --checkpoint-dir=stored"
    await run(flags).finished
    expect(await run(flags).finished).toMatchObject({
      code: 1,
      stderr: expect.stringMatching(/reached\s+the\s+checkpoint/)
    })
    expect(existsSync(join(cwd, "stored"))).toBe(false)
    expect((await run("--run-dir=run").finished).stderr).toMatch(/step 7 was in \S+stored, .* starts from nothing/)
  })

  it("keeps its good checkpoint when any one rank's loss is NaN", async () => {
    const { cwd, run } = project(`
for step in range(1, 5):
    with regroup.checkpoint(step, {"loss": float("nan") if rank == 1 and step > 1 else 0.5}) as folder:
        (folder / str(rank)).write_text("weights")
`)
    const { stderr } = await run("--nproc-per-node=2 --checkpoint-dir=stored --keep-checkpoints=1").finished
    expect(stderr).toContain('its metric "loss" is NaN')
    expect(readdirSync(join(cwd, "stored")).sort()).toEqual(["000001-step-1", "000004-step-4", "index.jsonl"])
  })

  it.skipIf(lacks("mounts"))("on a read-only disk is called that, as a run folder is", async () => {
    const { cwd } = project("save(1)")
    const jobs = ["--run-dir=disk/run", "--run-dir=run --checkpoint-dir=disk/stored"]
    const script = `mkdir disk; mount -t tmpfs -o ro tmpfs disk; ${jobs.map((flags) => `"$0" "$1" ${flags} train.py; echo $?`).join("; ")}`
    const { stderr, stdout } = await start("unshare", ["-Urm", "sh", "-c", script, process.execPath, bin], { cwd })
      .finished
    expect(stdout).toBe("2\n1\n")
    expect(stderr).toMatch(/run folder:.*read-only file system.*step 1.*read-only file system/s)
  })
})

describe.skipIf(lacks("python"))("the job's temporary files", () => {
  it.each(["auto", "off"])("are made again after a cleaner has passed, with --warm %s", async (warm) => {
    const { run, touch } = project(`
latest = regroup.latest_checkpoint()
print("from", latest and latest.step, "of", regroup.broadcast(rank))
if attempt == 0:
    save(500)
    wait("cleaned")
    raise ValueError("one crash")
`)
    const TMPDIR = workspace()
    const job = run(`--nproc-per-node=2 --max-restarts=1 --warm=${warm}`, { TMPDIR })
    await job.waitFor(/waiting.*waiting/s)
    for (const name of readdirSync(TMPDIR)) rmSync(join(TMPDIR, name), { recursive: true })
    touch("cleaned")
    const { code, stdout } = await job.finished
    expect([code, stdout.match(/from 500.*/g)]).toEqual([0, ["from 500 of 0", "from 500 of 0"]])
  })

  it("are needed: a rank that cannot reach its launcher raises", async () => {
    const { cwd } = project(`
for call in (regroup.latest_checkpoint, regroup.barrier, lambda: regroup.broadcast(1), lambda: save(1)):
    try:
        print("alone:", call())
    except regroup.RegroupError:
        print("raised")
`)
    const rank = 'rm "$REGROUP_SOCKET"; exec "$PYTHON_EXEC" train.py'
    const { stdout } = await regroup(["--no-python", "sh", "-c", rank], { cwd }).finished
    expect(stdout).toBe("raised\n".repeat(4))
    expect(existsSync(join(cwd, ".regroup/unmanaged-checkpoints"))).toBe(false)
  })
})

describe.skipIf(lacks("python"))("a worker's flood", () => {
  it("of text is cut on every path", async () => {
    const { cwd, run } = project(`
huge = "start " + "x" * 5_000_000 + " end"
regroup.report({huge: 1}, step=1)
if attempt == 0:
    regroup.fail(huge)
if attempt == 1:
    raise ValueError(huge)
with regroup.checkpoint(1, {huge: 1}):
    raise type(huge, (Exception,), {})()
`)
    const { code, stderr } = await run("--run-dir=run --max-restarts=2 --redirects=3").finished
    const stored = ["result.json", ...readdirSync(join(cwd, "run/events")).map((name) => `events/${name}`)]
    const sizes = [stderr.length, ...stored.map((name) => statSync(join(cwd, "run", name)).size)]
    expect(code).toBe(1)
    expect(Math.max(...sizes)).toBeLessThan(1_000_000)
    expect(readResult(join(cwd, "run")).attempts[0].failure.message).toMatch(/start x+ \[\d+ characters left out\] x/)
  })

  it("of reports keeps the newest, and holds up neither a save nor a refusal to retry", async () => {
    const { cwd, run } = project(`
for step in range(1, 3001):
    regroup.report({f"m{i}": i / 7 for i in range(500)}, step=step)
save(step)
regroup.fail("the loss is NaN", retry=False)
`)
    await run("--run-dir=run --max-restarts=1").finished
    expect(readResult(join(cwd, "run")).attempts).toMatchObject([
      { failure: { message: expect.stringContaining("the loss is NaN") } }
    ])
    const [journal] = readdirSync(join(cwd, "run/events"))
    expect(readFileSync(join(cwd, "run/events", journal), "utf8")).toMatch(/"Reported".*"step":3000,/)
    expect(existsSync(join(cwd, "run/checkpoints/000001-step-3000"))).toBe(true)
  })
})
