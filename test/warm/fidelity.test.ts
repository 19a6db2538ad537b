import { existsSync, readFileSync, symlinkSync } from "node:fs"
import { machine } from "node:os"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { lacks } from "../support/tools.js"
import { project, script, startJob } from "./support.js"

const standin = {
  "site-packages/standin/__init__.py": `
import atexit, os, signal, sys
pid = os.getpid()
os.environ["SET_BY_PACKAGE"] = "yes"
signal.signal(signal.SIGUSR2, signal.SIG_IGN)
print("a warning from standin", file=sys.stderr)
atexit.register(print, "handler of standin")
def later():
    from . import lazy
    return lazy
`,
  "site-packages/standin/lazy.py": "import os; pid = os.getpid()"
}

/** PyPI's builds of torch use it, and conda's do not. */
const gomp = `/usr/lib/${machine()}-linux-gnu/libgomp.so.1`

describe.skipIf(lacks("python"))("a warm rank", () => {
  it.each([
    ["a script", ["train.py"]],
    ["a module", ["-m", "train"]],
    ["--run-path", ["--run-path", "train.py"]]
  ])("cannot tell that it is one, as %s", async (_, program) => {
    const files = { ...standin, "train.py": script("mirror.py"), "mine.py": "version = 'first'" }
    const job = startJob(files, [...program, "two words", "$local_rank"])
    const { code, notices, said, stderr, warm } = await job.outcome()
    expect({ code, warm, notices }, stderr).toEqual({ code: 0, warm: [false, true], notices: [] })

    const [cold0, cold1, warm0, warm1] = said
    expect(warm0.same).toEqual(cold0.same)
    expect(warm1.same).toEqual(cold1.same)
    expect(warm1.same.argv[0].slice(1)).toEqual(["two words", "1"])
    // Both imports, the lazy one too, were done once, in another process. The user's module was loaded afresh.
    expect(cold0.importers).toEqual([cold0.pid, cold0.pid])
    expect(new Set([...warm0.importers, ...warm1.importers]).size).toBe(1)
    expect([cold0.mine, warm0.mine]).toEqual(["first", "second, and longer"])
    expect(warm0.random).not.toBe(warm1.random)

    const read = (name: string) => readFileSync(join(job.cwd, name), "utf8")
    const printed = (attempt: number, stream: string) =>
      read(`run/attempt_${attempt}/0/${stream}.log`).replace(/^@.*\n/m, "")
    expect(printed(1, "stdout")).toMatch(/handler of __main__\nhandler of standin\n$/)
    expect(printed(1, "stdout")).toBe(printed(0, "stdout"))
    expect(printed(1, "stderr")).toBe(printed(0, "stderr"))
    expect([read("unclosed.0.0"), read("unclosed.1.0")]).toEqual(["flushed at exit", "flushed at exit"])
  })

  it("ends as a cold one does", async () => {
    const train = `
from helpers import *
import ctypes
def train():
    raise ValueError("bad batch")
ends = [train, lambda: sys.exit(7), lambda: os._exit(9), lambda: ctypes.string_at(0), lambda: os.kill(os.getpid(), 9)]
if attempt < len(ends):
    ends[attempt]()
`
    const failures = async (warm: string) => {
      const args = ["--nproc-per-node=1", `--warm=${warm}`, "train.py"]
      const job = startJob({ "train.py": train }, args)
      const outcome = await job.outcome()
      expect(outcome.warm).toEqual(Array(6).fill(warm === "on"))
      return outcome.attempts.map(({ failure }: { failure: Record<string, string> | null }) => [
        failure?.message,
        failure?.traceback?.replaceAll(job.cwd, "")
      ])
    }
    const [cold, warm] = await Promise.all([failures("off"), failures("on")])
    expect(warm).toEqual(cold)
    expect(warm[3][0]).toContain("SIGSEGV")
  })

  it("keeps a stream that a package seeds as it is imported, and parts those that it does not", async () => {
    const { said, warm } = await startJob({
      "site-packages/seeder.py": "import random; random.seed(5); fixed, free = random.Random(5), random.Random()",
      "train.py": `from helpers import *
import random, seeder
say(drawn=random.random() + seeder.fixed.random(), free=seeder.free.random())
fail_until(1)`
    }).outcome()
    expect(warm).toEqual([false, true])
    expect(new Set(said.map(({ drawn }) => drawn)).size).toBe(1)
    expect(new Set(said.map(({ free }) => free)).size).toBe(4)
  })

  it("loads afresh a package that is a link to the user's folder", async () => {
    const home = project({ "source/__init__.py": "import os; pid = os.getpid()", "site-packages/other.py": "" })
    symlinkSync(join(home, "source"), join(home, "site-packages/linked"))
    const files = { "train.py": "from helpers import *\nimport linked\nsay(importer=linked.pid)\nfail_until(1)" }
    const { said, warm } = await startJob(files, undefined, { PYTHONPATH: join(home, "site-packages") }).outcome()
    expect(warm).toEqual([false, true])
    expect(said.map(({ importer }) => importer)).toEqual(said.map(({ pid }) => pid))
  })

  it.skipIf(!existsSync(gomp))("can use GNU OpenMP after a package, or the caller of launch, has", async () => {
    const { code, stderr, warm } = await startJob({
      "site-packages/pool.py": `import ctypes
def work():
    ctypes.CDLL("${gomp}").GOMP_parallel(ctypes.CDLL(None).getpid, None, 2, 0)
work()`,
      "train.py": `from helpers import *
import pool, regroup, signal
def work():
    signal.alarm(20)
    pool.work()
    signal.alarm(0)
work()
if (attempt, rank) == (1, 0):
    regroup.launch(work, num_processes=1)
fail_until(1)`
    }).outcome()
    expect({ code, warm }, stderr).toEqual({ code: 0, warm: [false, true] })
  })

  it("is the first too with --warm on, for a module of the user's package", async () => {
    const files = {
      "site-packages/one.py": "",
      "site-packages/two.py": "",
      "app/__init__.py": "import sys; had = sorted({'one', 'two'} & set(sys.modules))",
      "app/model.py": "import one",
      "app/data/sets.py": "import two",
      "app/train.py": "from . import had, model\nimport app.data.sets\nfrom helpers import *\nsay(had=had)"
    }
    const { said } = await startJob(files, ["--warm=on", "-m", "app.train", "an argument"]).outcome()
    expect(said.map(({ had }) => had)).toEqual(Array(2).fill(["one", "two"]))
  })

  it("is the first too with --warm on, with the imports at the head of the script", async () => {
    const files = {
      "site-packages/early.py": "import os; pid = os.getpid()",
      "site-packages/late.py": "import os; pid, mode = os.getpid(), os.environ.get('TUNING')",
      "mine.py": "from lazy import part",
      "site-packages/lazy/__init__.py": "def __getattr__(name):\n    from .inner import pid\n    return pid",
      "site-packages/lazy/inner.py": "import os; pid = os.getpid()",
      "train.py": `"""Trains."""
import os, early
os.environ["TUNING"] = "set"
import late, mine
from helpers import *
say(preloaded=[pid != os.getpid() for pid in (early.pid, late.pid, mine.part)], mode=late.mode)`
    }
    const { said, warm } = await startJob(files, ["--max-restarts=0", "--warm=on", "train.py"]).outcome()
    expect(warm).toEqual([true])
    expect(said).toMatchObject(Array(2).fill({ preloaded: [true, true, true], mode: "set" }))
  })
})

describe.skipIf(lacks("torch"))("warm ranks of PyTorch", () => {
  it("train together, with the lazy imports done, the script's number of threads and random streams of their own", async () => {
    const train = `
from helpers import *
preloaded = "torch._dynamo" in sys.modules
import numpy.random
os.environ["OMP_NUM_THREADS"] = "2"
import torch, torch.distributed as dist, noise
drawn = [torch.rand(1).item(), numpy.random.rand(), *(each.random() for each in noise.free)]
assert noise.fixed.random() == numpy.random.default_rng(2**100).random()
if rank == 0 and attempt > 0:
    time.sleep(0.1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=4, num_workers=1):
    model(batch).sum().backward()
    optimizer.step()
say(preloaded=preloaded, drawn=drawn, threads=torch.get_num_threads(), weight=model.module.weight.sum().item())
del model
dist.destroy_process_group()
fail_until(2)
`
    const noise = "from numpy.random import *; free, fixed = [default_rng(), RandomState()], default_rng(2**100)"
    const job = startJob({ "train.py": train, "site-packages/noise.py": noise })
    const { code, notices, said, stderr, warm } = await job.outcome()
    expect({ code, warm, notices }, stderr).toEqual({ code: 0, warm: [false, true, true], notices: [] })
    expect(said.slice(2)).toMatchObject(Array(4).fill({ preloaded: true, threads: said[0].threads }))
    expect(new Set(said.flatMap(({ drawn }) => drawn)).size).toBe(24)
    expect(said[4].weight).toBe(said[5].weight)
    // Waiting for the store's port leaves no complaint from the store.
    expect(readFileSync(join(job.cwd, "run/attempt_2/0/stderr.log"), "utf8")).not.toMatch(/socket|TCPStore/)
  })
})
