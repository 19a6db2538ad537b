/** `regroup wrap` on tools that need no PyTorch. test/frameworks/wrap.test.ts has the real ones. */
import { existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { isAlive, readResult, regroup, until, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"

const wrap = (cwd: string, options: ReadonlyArray<string>, script: string, env = {}) =>
  regroup(["wrap", ...options, "--", "sh", "-c", script], { cwd, env })

/** Takes a while to save, which a tool's early death must not cut short. */
const saver = `
for name in TERM INT; do trap "sleep 0.3; echo $name >saved; exit 0" $name; done
trap 'echo got USR1' USR1
echo "up $$"; while :; do sleep 0.05; done`
const startSaver = async (options: ReadonlyArray<string> = [], then = "true") => {
  const cwd = workspace({ "saver.sh": saver })
  const job = wrap(cwd, options, `echo "tool $$"; torchrun --no-python sh saver.sh; ${then}`)
  const [, tool, rank] = (await job.waitFor(/tool (\d+)\nup (\d+)/)).map(Number)
  const saved = () => existsSync(join(cwd, "saved")) && readFileSync(join(cwd, "saved"), "utf8").trim()
  /** What had been saved when `wrap` itself exited. */
  const exited = new Promise((resolve) => job.child.on("exit", (code) => resolve({ code, saved: saved() })))
  return { ...job, tool, rank, saved, exited }
}

describe("regroup wrap", () => {
  it("adds its options to the tool's flags, wins over them, and keeps their paths", async () => {
    const cwd = workspace()
    mkdirSync(join(cwd, "inner"))
    const rank = 'echo "$WORLD_SIZE $OWN"; exit $((1 - TORCHELASTIC_RESTART_COUNT))'
    const script = `cd inner; OWN=tool torchrun --role=mine --tee=3 --max_restarts=0 --no-python sh -c '${rank}'`
    const { code, stdout } = await wrap(cwd, ["--max-restarts=1", "--run-dir=run"], script).finished
    expect({ code, stdout }).toEqual({ code: 0, stdout: "[mine0]:1 tool\n".repeat(2) })
    expect(readResult(join(cwd, "run")).attempts).toHaveLength(2)
  })

  it("gives the tool the job's status, and exits with the tool's", async () => {
    const { code, stderr, stdout } = await wrap(workspace(), [], "torchrun --no-python false; echo $?; exit 7").finished
    expect({ code, stdout }).toEqual({ code: 7, stdout: "1\n" })
    expect(stderr).toContain("the job failed (WorkerExitedError)")
    expect(stderr).not.toContain("never called")
  })

  it("leaves nothing of itself in the ranks' environment", async () => {
    const { stdout } = await wrap(workspace(), [], "torchrun --no-python env", { PYTHONPATH: "/own" }).finished
    expect(stdout).not.toContain("REGROUP_WRAP")
    expect(stdout.split("\n")).toContain(`PATH=${process.env.PATH}`)
    expect(stdout).toMatch(/^PYTHONPATH=[^:]*_boot:\/own$/m)
  })

  it.skipIf(lacks("python")).each([
    ["own", "#!PATH -s\n"],
    ["with space", `#!/bin/sh\n'''exec' "PATH" "$0" "$@"\n' '''\n`]
  ])("gives the ranks the Python of the torchrun that it hides, in the folder %s", async (name, script) => {
    const [cwd, bin] = [workspace({ "job.py": "import sys; print(sys.executable)" }), workspace()]
    const own = join(bin, name, "python3.9")
    mkdirSync(join(bin, name))
    symlinkSync(python, own)
    writeFileSync(join(bin, "torchrun"), script.replace("PATH", own), { mode: 0o755 })
    const env = { PYTHON_EXEC: "", PATH: `${bin}:${process.env.PATH}`, VIRTUAL_ENV: join(python, "../..") }
    expect((await wrap(cwd, [], "torchrun job.py", env).finished).stdout).toBe(`${own}\n`)
  })

  it("waits for a job that the tool has left to start in the background", async () => {
    const cwd = workspace()
    const job = wrap(cwd, [], "(sleep 0.3; torchrun --no-python touch done) &")
    expect(await new Promise((resolve) => job.child.on("exit", () => resolve(existsSync(join(cwd, "done")))))).toBe(
      true
    )
    expect((await job.finished).stderr).not.toContain("never called")
  })

  it("passes on every signal to stop", async () => {
    const job = wrap(workspace(), [], "trap 'echo got; trap - TERM' TERM; echo up; while :; do sleep 0.05; done")
    for (const line of [/up/, /got/]) await job.waitFor(line).then(() => job.child.kill("SIGTERM"))
    expect((await job.finished).code).toBe(143)
  })

  it("says when nothing was caught, but not when the job was refused", async () => {
    const none = await wrap(workspace(), [], "torchrun --help").finished
    expect(none).toMatchObject({ code: 0, stderr: expect.stringContaining("sh never called torchrun") })
    const refused = await wrap(workspace(), [], "torchrun --nproc-per-nod3 2 job.py").finished
    expect(refused).toMatchObject({ code: 2, stderr: expect.not.stringContaining("never called") })
  })

  it.each([
    ["wrap touch ran", /needs a command, after --/],
    ["wrap --max-restart5 1 -- touch ran", /no flag --max-restart5/],
    ["wrap --hang-warn soon -- touch ran", /--hang-warn/],
    ["wrap -- no-such-tool", /no-such-tool is not on PATH/]
  ])("refuses %s before anything runs", async (line, message) => {
    const cwd = workspace()
    const { code, stderr } = await regroup(line.split(" "), { cwd }).finished
    expect({ code, ran: existsSync(join(cwd, "ran")) }).toEqual({ code: 2, ran: false })
    expect(stderr).toMatch(message)
  })

  it.each([
    ["SIGTERM", [], { code: 143, saved: "TERM" }],
    ["SIGINT", [], { code: 130, saved: "INT" }],
    ["SIGUSR2", ["--stop-on=SIGUSR2"], { code: 143, saved: "TERM" }]
  ] as const)("outlasts the job's save after %s", async (name, options, expected) => {
    const job = await startSaver(options)
    job.child.kill(name)
    expect(await job.exited).toEqual(expected)
  })

  it("passes SIGUSR1 to the ranks and not to the tool, and stops the job of a tool that dies", async () => {
    const job = await startSaver()
    job.child.kill("SIGUSR1")
    await job.waitFor(/got USR1/)
    expect(isAlive(job.tool)).toBe(true)
    process.kill(job.tool, "SIGKILL")
    expect(await job.exited).toMatchObject({ saved: "TERM" })
  })

  it("ends a script that tries again after a stop", async () => {
    const job = await startSaver(["--stop-on=SIGUSR1"], "until torchrun --no-python sleep 1000; do :; done")
    job.child.kill("SIGUSR1")
    expect(await job.exited).toEqual({ code: 143, saved: "TERM" })
  })

  it("takes the tool and its job with it when it is killed", async () => {
    const job = await startSaver([], "sleep 1000")
    job.child.kill("SIGKILL")
    // The supervisor holds the streams until it has finished its run folder.
    await job.finished
    await until("the job to end", () => !isAlive(job.rank) && !isAlive(job.tool))
    expect(job.saved()).toBe("TERM")
  })

  it.skipIf(lacks("python"))("is not what runs if a file has its name", async () => {
    const cwd = workspace({ wrap: "print('script')" })
    expect((await regroup(["wrap"], { cwd }).finished).stdout).toBe("script\n")
  })
})
