import { mkdirSync, readFileSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { readEvents, readResult, regroup, root, start, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"

const standin = readFileSync(join(root, "test/hangs/standin.py"), "utf8")

/** Runs `job.py`, or the given command, to its end. */
const run = async (files: Record<string, string>, args: ReadonlyArray<string> = ["job.py"], env = {}) => {
  const cwd = workspace(files)
  const finished = await regroup(["--run-dir=run", "--warm=off", "--restart-backoff=off", ...args], { cwd, env })
    .finished
  const { attempts } = readResult(join(cwd, "run"))
  return { ...finished, cwd, attempts, failure: attempts[0].failure, events: readEvents(join(cwd, "run")) }
}

describe.skipIf(lacks("python"))("the probe", () => {
  it("changes nothing that a script or its children can see", async () => {
    const cwd = workspace({
      "job.py": `
import multiprocessing as mp, os, signal, subprocess, sys
def child(): print("child", __name__, getattr(sys, "customized", None))
if __name__ == "__main__":
    import threading
    print(__file__, sys.argv, sys.path, sys.customized, sys.modules["sitecustomize"].__file__, "torch" in sys.modules)
    print(sys.excepthook is sys.__excepthook__, threading.enumerate()[1:], signal.pthread_sigmask(signal.SIG_BLOCK, []))
    print([signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM)])
    # A thread that left this signal unblocked would take it, and die of it.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    os.kill(os.getpid(), signal.SIGUSR2)
    print(signal.sigwait([signal.SIGUSR2]))
    for method in ("fork", "spawn", "forkserver"):
        for target in (child, int.from_bytes):
            process = mp.get_context(method).Process(target=target)
            process.start(); process.join()
            print(method, process.exitcode)
    print(subprocess.run([sys.executable, "-c", "1/0"], capture_output=True).returncode)
`
    })
    mkdirSync(join(cwd, "own"))
    writeFileSync(join(cwd, "own/sitecustomize.py"), "import sys; sys.customized = getattr(sys, 'customized', 0) + 1")
    const options = { cwd, env: { PYTHONPATH: join(cwd, "own") } }
    const bare = await start(python, ["-u", "job.py", "--flag"], options).finished
    const supervised = await regroup(["job.py", "--flag"], options).finished
    expect(bare.stdout).toContain("forkserver 1")
    expect(supervised).toMatchObject({ code: 0, stdout: bare.stdout })
  })

  it("loads only built-in modules beside its own", async () => {
    const list = "import sys; print(*sys.modules)"
    const bare = (await start(python, ["-c", list]).finished).stdout.split(/\s/)
    const added = (await run({ "job.py": list })).stdout.split(/\s/).filter((name) => !bare.includes(name))
    const allowed = /^(regroup|__future__|_json|_socket|select|faulthandler|atexit|gc)\b/
    expect(added).toContain("regroup._probe")
    expect(added.filter((name) => !allowed.test(name))).toEqual([])
  })

  it("lets a running thread of gloo's finish before Python finalizes, and waits for no other", async () => {
    const job = `
import ctypes, hashlib, os, threading
started = threading.Barrier(3)
def work(name, rounds):
    ctypes.CDLL(None).prctl(15, name)
    started.wait()
    hashlib.pbkdf2_hmac("sha256", b"", b"", rounds)
    os.write(1, name)
threads = [(b"pt_gloo_runloop", 1_000_000), (b"other", 2_000_000_000)]
for args in threads: threading.Thread(target=work, args=args, daemon=True).start()
started.wait()
hashlib.pbkdf2_hmac("sha256", b"", b"", 50_000)`
    const { code, stdout } = await regroup(["job.py"], { cwd: workspace({ "job.py": job }) }).finished
    expect([code, stdout.trim()]).toEqual([0, "pt_gloo_runloop"])
  })

  it("reports an exception that is printed by another hook, while a thread keeps the process alive", async () => {
    const { failure, cwd } = await run(
      {
        "job.py": `
import sys, threading, time
def hook(*error): time.sleep(0.5); print("printed", file=sys.stderr)
sys.excepthook = hook
threading.Thread(target=time.sleep, args=(600,)).start()
error = ValueError("bad batch"); error.__notes__ = ["a note"]
raise error`
      },
      ["--shutdown-timeout=0", "job.py"]
    )
    expect(failure).toMatchObject({
      summary: "ValueError: bad batch",
      traceback: expect.stringContaining("raise error")
    })
    expect(readFileSync(join(cwd, "run/attempt_0/0/stderr.log"), "utf8")).toBe("printed\n")
  })

  it("reports no exception that the program survives", async () => {
    const { code, events } = await run({
      "job.py": `
import code, ctypes, sys, threading, time
thread = threading.Thread(target=lambda: 1 / 0); thread.start(); thread.join()
ctypes.CFUNCTYPE(None)(lambda: 1 / 0)()
code.InteractiveInterpreter().runsource("1 / 0")
time.sleep(0.3)
sys.excepthook = lambda *error: sys.exit(0)
raise ValueError("forgiven")`
    })
    expect([code, events.filter(({ _tag }) => _tag === "RankFailed")]).toEqual([0, []])
  })

  it("follows a rank behind a shell, and behind a wrapper in Python", async () => {
    const files = {
      "standin.py": standin,
      "first.py": "import regroup; regroup.barrier(); raise SystemError('the wrapper goes on')",
      "wrap.py": "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'job.py']))",
      "job.py": `
import time, regroup, standin
regroup.barrier()
standin.install(_world=standin.world)
standin.record("all_reduce", done=True)
def next_batch(): time.sleep(600)
if standin.rank == 1: next_batch()
standin.record("all_reduce", done=False)
standin.block_on_the_device()`
    }
    const shell = ["--no-python", "sh", "-c", `"${python}" first.py; "${python}" wrap.py; exit $?`]
    const { failure } = await run(files, ["--nproc-per-node=2", "--collective-timeout=5", ...shell])
    expect(failure.message).toMatch(/^rank 1 has not reached all_reduce #2, .*it is in job\.py:6, next_batch/)
  })

  it("runs on with one warning when torch's private names have moved", async () => {
    const job = "import time, regroup, standin; standin.install(); time.sleep(1); regroup.barrier(); print('done')"
    const { code, stderr, stdout } = await run({ "standin.py": standin, "job.py": job }, [
      "--nproc-per-node=3",
      "job.py"
    ])
    expect([code, stdout.match(/done/g)?.length]).toEqual([0, 3])
    expect(stderr.match(/process groups cannot be read.*_world/g)).toHaveLength(1)
  })

  it("is excused its silence while Python shuts down", async () => {
    const job = `
import time, regroup
regroup.report()
class Model:
    def __del__(self, sleep=time.sleep): sleep(4)
model = Model()`
    const flags = ["--health-check-timeout=2", "--progress-timeout=2", "--hang-warn=2", "job.py"]
    const { code, stderr } = await run({ "job.py": job }, flags)
    expect([code, stderr]).toEqual([0, expect.not.stringContaining("warning")])
  })

  it("is excused its silence while torch loads, but not afterwards, nor if the rank is stopped", async () => {
    const job = "import torch\nprint('loaded')\ntorch.hold(600)"
    const flags = ["--health-check-timeout=2", "job.py"]
    const holding = "import ctypes\nhold = ctypes.PyDLL(None).sleep\nhold(4)"
    const [slow, stopped] = await Promise.all([
      run({ "job.py": job, "torch.py": holding }, flags),
      run({ "job.py": job, "torch.py": "import signal; signal.raise_signal(signal.SIGSTOP)" }, flags)
    ])
    expect(slow).toMatchObject({ stdout: "loaded\n", failure: { check: "liveness" } })
    expect(stopped.failure).toMatchObject({ check: "liveness", hint: "rank 0 is stopped by a signal" })
    for (const { failure } of [slow, stopped]) expect(failure.elapsed).toBeLessThan(30_000)
  })

  it("is not excused if the rank is stopped while Python shuts down", async () => {
    const job = `
import signal, time, regroup
regroup.report()
class Model:
    def __del__(self, sleep=time.sleep, stop=signal.raise_signal, number=int(signal.SIGSTOP)):
        sleep(2)
        stop(number)
        sleep(600)
model = Model()`
    const { failure } = await run({ "job.py": job }, ["--health-check-timeout=2", "job.py"])
    expect(failure).toMatchObject({ check: "liveness", ranks: [0], hint: "rank 0 is stopped by a signal" })
    expect(failure.elapsed).toBeGreaterThan(3500)
    expect(failure.elapsed).toBeLessThan(60_000)
  })

  it("is still excused after stops that are shorter than the limit", async () => {
    const job = `
import os, subprocess, time, regroup
regroup.report()
pauses = f"sleep 2; for n in 1 2; do kill -STOP {os.getpid()}; sleep 1.2; kill -CONT {os.getpid()}; sleep 2.5; done"
subprocess.Popen(pauses, shell=True)
class Model:
    def __del__(self, sleep=time.sleep): sleep(8)
model = Model()`
    expect((await run({ "job.py": job }, ["--health-check-timeout=4", "job.py"])).code).toBe(0)
  })

  it("leaves a worker without one to the deadline on output", async () => {
    const { failure } = await run({}, ["--output-timeout=1", "--no-python", "sh", "-c", "echo started; sleep 600"])
    expect(failure).toMatchObject({ _tag: "WorkerHealthCheckTimeoutError", check: "output", ranks: [0] })
  })
})

describe.skipIf(lacks("python"))("the Python API", () => {
  const script = `
import datetime, os, regroup
rank = int(os.environ.get("RANK", 0)); last = int(os.environ.get("WORLD_SIZE", 1)) - 1
with regroup.section("load", timeout=datetime.timedelta(minutes=5)):
    regroup.barrier()
for value in ({"seed": [rank, 2**70, "é\\ud800"]}, ({rank}, b"x", float("inf")), None, str(rank) * 3_000_000):
    print(ascii(regroup.broadcast(value, root=last))[:60])
regroup.report({"loss": float("nan"), "lr": 1}, step=7)
regroup.synchronize(timeout=1)
for misuse in (
    lambda: regroup.broadcast(1, root=9), lambda: regroup.report({"loss": "high"}),
    lambda: regroup.report({}, step=float("inf")), lambda: regroup.section("x", timeout=-1).__enter__(),
):
    try: misuse()
    except (TypeError, ValueError) as error: print(error)
regroup.barrier()
if rank == last: regroup.fail("bad config", retry=False)
regroup.barrier()`
  const printed = (last: number) => [
    `{'seed': [${last}, 1180591620717411303424, '\\xe9\\ud800']}`,
    `({${last}}, b'x', inf)`,
    "None",
    `'${`${last}`.repeat(59)}`,
    `the root must be a rank from 0 to ${last}, not 9`,
    "the metric 'loss' must be one number, not 'high'",
    "the step must be finite, not inf",
    "the timeout must be more than 0 seconds, or None, not -1",
    ""
  ]

  it("serves a group under the launcher", async () => {
    const flags = ["--nproc-per-node=2", "--max-restarts=3", "job.py"]
    const { attempts, cwd, events } = await run({ "job.py": script }, flags)
    expect(readFileSync(join(cwd, "run/attempt_0/0/stdout.log"), "utf8").split("\n")).toEqual(printed(1))
    expect(events.find(({ _tag }) => _tag === "Reported")).toMatchObject({ step: 7, metrics: { loss: "NaN", lr: 1 } })
    expect(attempts).toMatchObject([{ failure: { ranks: [1], summary: "regroup.fail: bad config" }, casualties: [0] }])
  })

  it("acts as a group of one outside it", async () => {
    const options = { cwd: workspace({ "job.py": script }), env: { PYTHONPATH: join(root, "python") } }
    const { code, stderr, stdout } = await start(python, ["job.py"], options).finished
    expect([code, stderr, stdout.split("\n")]).toEqual([1, "regroup.fail: bad config\n", printed(0)])
  })

  it("ends the attempt for an overrun section, and for a device that hangs or fails", async () => {
    const job = `
import os, sys, time, types, regroup
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def synchronize(index): time.sleep(600) if attempt == 1 else int("an ECC error")
cuda = types.SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 0, synchronize=synchronize)
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
if attempt == 0:
    with regroup.section("eval", timeout=0.2): time.sleep(600)
regroup.synchronize(timeout=0.2 if attempt == 1 else None)`
    const { attempts } = await run({ "job.py": job }, ["--max-restarts=2", "job.py"])
    expect(attempts).toMatchObject([
      { failure: { _tag: "SectionTimeoutError", section: "eval", ranks: [0] } },
      { failure: { _tag: "StreamSyncTimeoutError", timeout: 200 } },
      { failure: { _tag: "StreamSyncFailedError", cause: expect.stringContaining("an ECC error") } }
    ])
  })

  it("reports without blocking while the supervisor is stopped", async () => {
    const job = `
import os, signal, regroup
regroup.barrier()
os.kill(os.getppid(), signal.SIGSTOP)
for step in range(30_000): regroup.report({"loss": 0.5}, step)
os.kill(os.getppid(), signal.SIGCONT)`
    expect((await run({ "job.py": job })).code).toBe(0)
  })
})

describe.skipIf(lacks("python"))("regroup stacks", () => {
  it("shows a live job's stacks, equal ones once, and disturbs no rank", async () => {
    const cwd = workspace({
      "job.py": `
import ctypes, os, threading, time, regroup
rank = int(os.environ["RANK"])
def prefetch(): time.sleep(600)
def train(): os.read(os.open("gate", os.O_RDONLY), 1)
threading.Thread(target=prefetch, name="Prefetcher", daemon=True).start()
regroup.barrier()
print("up")
# A signal would cut this sleep short.
if rank == 2: print("woken", ctypes.PyDLL(None).sleep(600))
train()`
    })
    await start("mkfifo", ["gate"], { cwd }).finished
    const job = regroup(["--nproc-per-node=3", "--run-dir=run", "job.py"], { cwd })
    await job.waitFor(/(up\n[\s\S]*){3}/)
    const stacks = (...args: ReadonlyArray<string>) => regroup(["stacks", ...args], { cwd }).finished
    const { code, stdout } = await stacks("run")
    expect(code).toBe(0)
    expect(stdout).toMatch(/^rank 2 is blocked, .*GIL.*\n\nranks 0-1:\n.*line 11, in <module>\n.*line 5, in train\n$/)
    expect((await stacks("--all-threads", "run")).stdout).toMatch(/Thread Prefetcher:\n[\s\S]*in prefetch/)
    job.child.kill("SIGTERM")
    expect((await job.finished).stdout).not.toContain("woken")
    expect(await stacks("run")).toMatchObject({ code: 2, stderr: expect.stringContaining("no job is running there") })
  })
})
