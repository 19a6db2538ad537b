import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { bin, readResult, start, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { signalTree } from "./signalTree.js"
import { startScript } from "./support.js"

const listener = `
import os, signal, time
def hear(number, _):
    os.write(1, f"heard {signal.Signals(number).name}\\n".encode())
    if number not in (signal.SIGUSR1, signal.SIGUSR2):
        os._exit(0)
for name in "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGQUIT", "SIGALRM", "SIGHUP":
    signal.signal(getattr(signal, name), hear)
print("ready")
time.sleep(1000)
`

describe.skipIf(lacks("python"))("a signal", () => {
  it.each([
    ["SIGTERM", "", 143],
    ["SIGQUIT", "", 131],
    ["SIGALRM", "--signals-to-handle SIGTERM,SIGALRM", 142]
  ] as const)("%s reaches the ranks, spends no restart, and sets the status", async (signal, flags, status) => {
    const job = startScript(listener, `--max-restarts 3 --warm off ${flags}`)
    await job.waitFor(/ready/)
    job.child.kill(signal)
    const { code, stderr, stdout } = await job.finished
    expect([code, stdout]).toEqual([status, `ready\nheard ${signal}\n`])
    expect(stderr).toMatch(new RegExp(`the job was stopped by ${signal}. Logs: run\n$`))
    expect(readResult(job.runDir)).toMatchObject({ status: "interrupted", exitCode: status, attempts: { length: 1 } })
  })

  it("is heard during the pause before a restart", async () => {
    const job = startScript("raise SystemExit(1)", "--max-restarts -1 --warm off")
    await job.waitFor(/restarting in/)
    job.child.kill("SIGINT")
    expect((await job.finished).code).toBe(130)
  })

  it("SIGUSR1 reaches a rank once, whether Slurm sends it to every process or to its task, and ends no job", async () => {
    const env = { SLURM_JOB_ID: "1", SLURM_STEP_ID: "0" }
    const job = startScript(listener, "--signals-to-handle SIGUSR1,SIGTERM", { env })
    await job.waitFor(/ready/)
    signalTree(job.pid, "SIGUSR1")
    await job.waitFor(/SIGUSR1/)
    // Signals are passed on in order, so a second SIGUSR1 would come before this.
    job.child.kill("SIGUSR2")
    await job.waitFor(/SIGUSR2/)
    job.child.kill("SIGUSR1")
    await job.waitFor(/SIGUSR2\nheard SIGUSR1/)
    job.child.kill("SIGTERM")
    const stdout = "ready\nheard SIGUSR1\nheard SIGUSR2\nheard SIGUSR1\nheard SIGTERM\n"
    expect(await job.finished).toMatchObject({ code: 143, stdout })
  })

  /** Runs a command on a terminal, closes that once the file `ready` exists, and prints the exit status. */
  const hangUp = `
import os, pty, sys, time
pid, terminal = pty.fork()
if pid == 0:
    os.execvp(sys.argv[1], sys.argv[1:])
while not os.path.exists("ready"):
    time.sleep(0.02)
os.close(terminal)
open("closed", "w").close()
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
`
  it.each([
    ["stops a job on a terminal", [], "time.sleep(1000)", 129],
    ["leaves a job under nohup alone", ["nohup"], "time.sleep(0.3)", 0]
  ])("SIGHUP %s", async (_, prefix, rest, status) => {
    const script = `import os, time\nopen("ready", "w").close()\nwhile not os.path.exists("closed"): time.sleep(0.02)\n${rest}`
    const cwd = workspace({ "job.py": script })
    const command = [...prefix, process.execPath, bin, "--run-dir", "run", "job.py"]
    const { stdout } = await start(python, ["-c", hangUp, ...command], { cwd }).finished
    expect([stdout, readResult(join(cwd, "run")).exitCode]).toEqual([`${status}\n`, status])
  })
})
