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

  it("a handler runs to its end though it awaits, has interrupted a loader, or cannot begin until a peer has saved", async () => {
    const { cwd } = await run(
      5,
      `
import asyncio, dis, fcntl
def handle(action): signal.signal(signal.SIGTERM, lambda *_: (action(), os._exit(0)))
if rank == 0:
    for other in [*range(1, 5)] * 3:
        time.sleep(0.01)
        while not is_asleep(other): time.sleep(0.02)
    os.kill(os.getpid(), signal.SIGKILL)
lock, wait = open("lock", "w"), fcntl.flock
if rank == 1:
    handle(lambda: save("over a loader"))
    wait(lock, fcntl.LOCK_EX)
    ready()
    exec(compile("time.sleep(3600)", "torch/utils/data/dataloader.py", "exec"))
if rank in (2, 3):
    # As in a collective, which rank 1's end breaks for rank 2, and nothing for rank 3.
    handle(lambda: open(f"released {rank}", "w"))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    while not is_asleep(1): time.sleep(0.02)
    ready()
    if rank == 3: wait = lambda *_, wait=time.sleep: wait(3600)
    wait(lock, fcntl.LOCK_EX)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
async def serve():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    ready()
    await stop.wait()
    await asyncio.sleep(2.5)
    open("awaiting", "w")
asyncio.run(serve())`
    )
    const saves = ["over a loader", "released 2", "awaiting"]
    expect(saves.filter((name) => existsSync(join(cwd, name)))).toEqual(saves)
  })

  it("a culprit is not awaited for a thread that nothing will wake", async () => {
    const { stderr } = await run(1, `threading.Thread(target=threading.Event().wait).start()\nraise ValueError`)
    expect(stderr).toMatch(/waiting for threads, (?!10 s)/)
  })

  it("a script on torch that ends by sys.exit keeps its status and files, and its objects are not freed", async () => {
    const { cwd } = await run(
      1,
      `
import zipfile
sys.modules["torch"] = type(sys)("torch")
attempt = int(os.environ["REGROUP_ATTEMPT"])
class Marker:
    def __del__(self, mkdir=os.mkdir, name=f"freed {attempt}"): mkdir(name)
marker, archive = Marker(), zipfile.ZipFile(f"{attempt}.zip", "w")
print(attempt and zipfile.is_zipfile(f"{attempt - 1}.zip"), file=open("whole", "a"))
class Feeder:
    def __init__(self):
        self.done = threading.Event()
        threading.Thread(target=self.done.wait).start()
    def __del__(self): self.done.set()
def leave():
    feeder = Feeder()
    sys.exit(7)
def change_of_mind():
    try: sys.exit(5)
    except SystemExit: raise SystemExit(0)
try:
    raise ValueError
except ValueError:
    if attempt == 0: leave()
    if attempt == 1: exit("a message")
    change_of_mind()
finally:
    atexit.register(print, "at exit", file=open("whole", "a"))`,
      "--max-restarts=2"
    )
    const { attempts } = readResult(join(cwd, "run"))
    expect(attempts).toMatchObject([{ failure: { exitCode: 7 } }, { failure: { exitCode: 1 } }, { failure: null }])
    expect([0, 1, 2].map((attempt) => existsSync(join(cwd, `freed ${attempt}`)))).toEqual([false, false, true])
    expect(readFileSync(join(cwd, "whole"), "utf8")).toBe("0\nat exit\nTrue\nat exit\nTrue\nat exit\n")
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

it.skipIf(lacks("torch"))(
  "a loader's slow batch is awaited after break, but not while an exception unwinds",
  async () => {
    const { stdout } = await run(
      1,
      `
import torch
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 3600
began = torch.multiprocessing.Semaphore(0)
def batches(seconds):
    yield 0
    began.release()
    time.sleep(seconds)
    print("slept", seconds)
class Slow(torch.utils.data.IterableDataset):
    def __iter__(self): return batches(seconds)
def bar(loader): yield from loader
for seconds in (1, 3600):
    for _ in bar(torch.utils.data.DataLoader(Slow(), num_workers=1)):
        began.acquire()
        if seconds == 1: break
        raise ValueError`
    )
    expect(stdout).toBe("slept 1\n")
  }
)
