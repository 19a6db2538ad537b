import { existsSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { gunzipSync } from "node:zlib"
import { describe, expect, it } from "vitest"
import { readResult, regroup, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

const prelude = `
import atexit, ctypes, gzip, os, signal, sys, threading, time
rank = int(os.environ["RANK"])
def save(name):
    time.sleep(3.5)
    open(name, "w").close()
def ready(): os.symlink(f"/proc/{os.getpid()}/stat", f"ready{rank}")
def is_asleep(rank): return os.path.exists(f"ready{rank}") and ") S " in open(f"ready{rank}").read()
`

/** The grace period is endless, so a job that waits it out fails its test. */
const run = async (ranks: number, script: string, ...flags: Array<string>) => {
  const cwd = workspace({ "job.py": prelude + script })
  const args = [`--nproc-per-node=${ranks}`, "--run-dir=run", "--warm=off", "--shutdown-timeout=1h", ...flags]
  return { cwd, ...(await regroup([...args, "job.py"], { cwd }).finished) }
}

describe.skipIf(lacks("python"))("after a failure", () => {
  it("ranks that work on SIGTERM get their time, and those that stay blocked get none", async () => {
    const { code, cwd } = await run(
      9,
      `
flag = threading.Event()
def handle(action): signal.signal(signal.SIGTERM, lambda *_: action())
def and_exit(action): return lambda: (action(), os._exit(0))
def hold_gil(seconds): ctypes.PyDLL(None).sleep(seconds)
if rank == 0:
    for other in [*range(1, 9)] * 3:
        time.sleep(0.01)
        while not is_asleep(other): time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
if rank == 1: handle(and_exit(lambda: save("in the handler")))
if rank == 2: handle(and_exit(lambda: (hold_gil(5), open("with the GIL", "w"))))
if rank == 3: handle(threading.Thread(target=and_exit(lambda: save("on a thread"))).start)
if rank == 4: handle(sys.exit); atexit.register(save, "at exit")
if rank >= 5: handle(flag.set)
if rank >= 7: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
ready()
if rank == 5:
    while not flag.is_set(): time.sleep(0.01)
    and_exit(lambda: save("after the step"))()
if rank == 8: hold_gil(3600)
time.sleep(3600)`
    )
    expect(code).toBe(1)
    const saves = ["in the handler", "with the GIL", "on a thread", "at exit", "after the step"]
    expect(saves.filter((name) => existsSync(join(cwd, name)))).toEqual(saves)
  })

  it("the culprit's exit handlers run and its files are flushed, but the freeing of its objects is not awaited", async () => {
    const { cwd, stderr } = await run(
      1,
      `
class Slow:
    def __del__(self, sleep=time.sleep): sleep(3600)
slow = Slow()
log, packed = open("log", "w"), gzip.open("packed.gz", "wt")
atexit.register(lambda: (time.sleep(1), log.write("and at exit")))
log.write("in the script ")
packed.write("whole")
raise ValueError("bad batch")`
    )
    expect(readFileSync(join(cwd, "log"), "utf8")).toBe("in the script and at exit")
    expect(`${gunzipSync(readFileSync(join(cwd, "packed.gz")))}`).toBe("whole")
    expect(stderr).not.toContain("still in exit handlers")
    expect(readResult(join(cwd, "run")).failure.summary).toBe("ValueError: bad batch")
  })

  it("an exit handler that was registered before the probe's gets its time too", async () => {
    const cwd = workspace({
      "early.py": `${prelude}
atexit.register(lambda: (time.sleep(1.5), open("uploaded", "w").close()))
sys.path.insert(0, os.environ["PYTHONPATH"].split(":")[0])
import sitecustomize`
    })
    const command = ["--no-python", "sh", "-c", 'exec "$PYTHON_EXEC" -S -c "$0"']
    const script = "try: import early\nexcept ImportError: pass\nraise ValueError"
    const { stderr } = await regroup([...command, script], { cwd }).finished
    expect(stderr).toContain("UserExceptionWithTraceback")
    expect(existsSync(join(cwd, "uploaded"))).toBe(true)
  })
})

describe.skipIf(lacks("torch"))("a script with its own handler of SIGTERM", () => {
  const script = `
import os, signal, time, torch
class Pids(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield os.getpid()
if __name__ == "__main__":
    loaders = [
        iter(torch.utils.data.DataLoader(Pids(), num_workers=1, multiprocessing_context=method))
        for method in ("fork", "spawn")
    ]
    pids = [int(next(loader)) for loader in loaders]
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    print("pids", os.getpid(), *pids)
    while not signals:
        time.sleep(0.01)
    time.sleep(2)
    print("saved after", len([next(loader) for loader in loaders for _ in range(20)]), "batches")
`

  it("keeps its loaders when every process is signalled, and ends them as it exits", async () => {
    const cwd = workspace({ "job.py": script })
    const job = regroup(["--shutdown-timeout=1h", "job.py"], { cwd })
    const [, rank, ...loaders] = (await job.waitFor(/pids (\d+) (\d+) (\d+)\n/)).map(Number)
    for (const pid of [...loaders, rank, job.pid]) process.kill(pid, "SIGTERM")
    const { code, stderr, stdout } = await job.finished
    expect([code, stdout]).toEqual([143, expect.stringContaining("saved after 40 batches")])
    expect(stderr).not.toContain("DataLoader")
  })
})
