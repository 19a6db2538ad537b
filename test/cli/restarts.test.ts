import { readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { readEvents, readResult, regroup, root, workspace } from "../support/job.js"
import { deviceSource, lacks } from "../support/tools.js"
import { runScript, words } from "./support.js"

describe.skipIf(lacks("torch"))("with PyTorch", () => {
  it("the DDP example survives three crashes, and ends with the weights of an undisturbed run", async () => {
    const cwd = workspace()
    const train = async (name: string, ...args: ReadonlyArray<string>) => {
      // A warm first start imports torch once for all four ranks.
      const flags = words(`--nproc-per-node 4 --max-restarts 3 --warm on --run-dir ${name}`)
      const example = [join(root, "examples/ddp.py"), ...words(`--out ${name}-out --steps 20 --save-every 4`), ...args]
      const { code, stderr } = await regroup([...flags, ...example], { cwd }).finished
      expect(code, stderr).toBe(0)
      return { stderr, weights: readFileSync(join(cwd, `${name}-out/weights.json`), "utf8") }
    }
    const crashed = await train("crashed", "--crash-at", "6,11,18")
    expect(crashed.weights).toBe((await train("undisturbed")).weights)
    expect(readResult(join(cwd, "crashed")).attempts).toMatchObject([
      { failure: { _tag: "UserExceptionWithTraceback", ranks: [1] }, casualties: [0, 2, 3] },
      { failure: { _tag: "WorkerExitedError", ranks: [2], signal: "SIGKILL" }, casualties: [0, 1, 3] },
      { failure: { _tag: "WorkerExitedError", ranks: [3], code: 3 }, casualties: [0, 1, 2] },
      { failure: null }
    ])
    expect(crashed.stderr).toMatch(/regroup: the job succeeded after 3 restarts. Logs: crashed\n$/)
  })

  it("20 of 20 restarts initialise, with a late rank in each", async () => {
    const script = `${deviceSource}
import os, time, torch, torch.distributed as dist
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
if rank == attempt % 2:
    time.sleep(0.1)
total = torch.ones(1, device=open_device())
dist.init_process_group(backend)
dist.all_reduce(total)
if rank == 1:
    print(attempt, int(total))
    os._exit(0 if attempt == 20 else 9)
time.sleep(0 if attempt == 20 else 1000)
`
    const job = await runScript(script, "--nproc-per-node 2 --max-restarts 20 --restart-backoff off --warm on")
    expect(job.code, job.stderr).toBe(0)
    expect(job.stdout).toBe(Array.from({ length: 21 }, (_, attempt) => `${attempt} 2\n`).join(""))
  })
})

describe.skipIf(lacks("python"))("the restart flags", () => {
  const failUntil = (attempt: number, before = "") =>
    `import os, sys, time\nn = int(os.environ["TORCHELASTIC_RESTART_COUNT"])\n${before}\nsys.exit(0 if n == ${attempt} else 40 + n)`
  const pauses = (runDir: string) =>
    readEvents(runDir).flatMap((event) => (event._tag === "AttemptDecided" ? [event.verdict.restartAfter] : []))

  it("restart at once the first time, then back off, and stop at the budget", async () => {
    const { code, runDir, stderr, verdict } = await runScript(failUntil(9), "--max-restarts 3 --warm off")
    expect(code).toBe(1)
    const [first, second, third, last] = pauses(runDir)
    expect([first, second > 0, third > second, last]).toEqual([0, true, true, null])
    expect(stderr).toMatch(
      /^regroup: attempt 0 failed: rank 0 on \S+ exited with code 40\nregroup: restarting now \(restart 1 of 3\). Logs: run\/attempt_0\/0\n/
    )
    expect(verdict).toMatch(/^regroup: the job failed after 3 restarts; no restart is left .*code 43/s)
  })

  it("-1 has no limit, but a fatal exit code ends the job", async () => {
    const flags = "--max-restarts -1 --fatal-exit-codes 2,45 --restart-backoff 0 --warm off"
    const { code, runDir, verdict } = await runScript(failUntil(9), flags)
    expect([code, pauses(runDir)]).toEqual([1, [0, 0, 0, 0, 0, null]])
    expect(verdict).toContain("--fatal-exit-codes")
  })

  it("count only the restarts within --restart-window", async () => {
    const run = (window: string) =>
      runScript(failUntil(3, "time.sleep(0.1)"), `--max-restarts 1 --restart-window ${window} --warm off`)
    expect((await run("50ms")).result).toMatchObject({ status: "succeeded", attempts: { length: 4 } })
    expect((await run("1h")).result).toMatchObject({ status: "failed", attempts: { length: 2 } })
  })

  it("ten jobs started together get ten ports, also for rank 0 to bind", async () => {
    const meeting = workspace()
    // Like rank 0, each binds its port late: only once all ten have been given theirs.
    const script = `
import os, socket, time
def meet(stage):
    open(f"${meeting}/{stage}{os.getpid()}", "w").close()
    while sum(name.startswith(stage) for name in os.listdir("${meeting}")) < 10:
        time.sleep(0.05)
meet("started")
try:
    store = socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))
finally:
    meet("bound")
print(os.environ["MASTER_PORT"])`
    const env = { TORCH_DISABLE_SHARE_RDZV_TCP_STORE: "1" }
    const jobs = await Promise.all(Array.from({ length: 10 }, () => runScript(script, "", { env })))
    expect(jobs.map(({ code }) => code)).toEqual(Array(10).fill(0))
    expect(new Set(jobs.map(({ stdout }) => stdout)).size).toBe(10)
  })
})
