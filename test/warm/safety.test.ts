import { execFileSync } from "node:child_process"
import { chmodSync, existsSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { templatesOf } from "../support/descendants.js"
import { until } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { project, startJob } from "./support.js"

const last = `if b"template" in open("/proc/self/cmdline", "rb").read(): open("followed", "w").close()`

describe.skipIf(lacks("python"))("a restart is cold, with its reason", () => {
  /** The template has imported `pkg` before `change` runs between the two attempts. */
  const changed = (files: Record<string, string>, change: string) => ({
    "site-packages/last.py": last,
    ...files,
    "train.py": `import pkg, last, shutil
from helpers import *
say(value=pkg.value)
fail_until(0)
def write(path, text):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    open(path, "w").write(text)
if attempt == 0 and rank == 0:
    wait_for("followed")
    ${change}
    sys.exit(3)`
  })
  const [old, newer] = ["value = 'old'", `"value = 'newer'"`]

  it.each<[string, Record<string, string>, string, RegExp]>([
    ["has been upgraded", { "site-packages/pkg.py": old }, `write(pkg.__file__, ${newer})`, /pkg.py has changed/],
    [
      "has had one of its files edited",
      { "site-packages/pkg/__init__.py": "from .inner import value", "site-packages/pkg/inner.py": old },
      `write("site-packages/pkg/inner.py", ${newer})`,
      /inner.py has changed/
    ],
    [
      "has been overwritten with its size and time kept",
      { "site-packages/pkg.py": `${old}  ` },
      `was = os.stat(pkg.__file__); write(pkg.__file__, ${newer}); shutil.rmtree("site-packages/__pycache__", True)
    os.utime(pkg.__file__, ns=(was.st_atime_ns, was.st_mtime_ns))`,
      /pkg.py has changed/
    ],
    [
      "has found a new version of one that it does not import",
      {
        "site-packages/pkg.py": `import importlib.metadata, importlib.util
value = importlib.util.find_spec("fast") and importlib.metadata.metadata("fast")["Summary"]`,
        "site-packages/fast.py": "",
        "site-packages/fast-1.0.dist-info/METADATA": "Summary: old"
      },
      `shutil.rmtree("site-packages/fast-1.0.dist-info"); write("site-packages/fast-2.0.dist-info/METADATA", "Summary: newer")`,
      /dist-info has changed/
    ],
    [
      "in a namespace has been replaced",
      { "site-packages/pkg.py": "from space.part import value", "site-packages/space/part/__init__.py": old },
      `shutil.rmtree("site-packages/space/part"); write("site-packages/space/part/__init__.py", ${newer})`,
      /space.part.*has changed/
    ],
    [
      "has been installed earlier on the path",
      { "site-packages/pkg.py": old },
      `write("user/site-packages/pkg/__init__.py", ${newer})`,
      /user.site-packages.pkg has changed/
    ],
    [
      "has gained an optional dependency",
      { "site-packages/pkg.py": `try: from fast import value\nexcept ImportError: ${old}` },
      `write("site-packages/fast.py", ${newer})`,
      /fast.py has changed/
    ],
    [
      "that only the spares import has been upgraded",
      {
        "site-packages/pkg.py": `import os; os.environ["RANK"]; ${old}
if os.environ["RANK"] == "1" and b"template" in open("/proc/self/cmdline", "rb").read(): open("followed", "w").close()`,
        "site-packages/last.py": ""
      },
      `write(pkg.__file__, ${newer})`,
      /pkg.py has changed/
    ],
    [
      "has lost its name to a module of the user's",
      { "site-packages/pkg.py": old },
      `write("pkg.py", ${newer})`,
      /own module pkg/
    ]
  ])("when a package %s", async (_, files, change, reason) => {
    const job = startJob(changed(files, change), undefined, { PYTHONPATH: "user/site-packages:site-packages" })
    const { code, notices, said, stderr, warm } = await job.outcome()
    expect({ code, warm }, stderr).toEqual({ code: 0, warm: [false, false] })
    expect(said.map(({ value }) => value)).toEqual(["old", "old", "newer", "newer"])
    expect(notices.at(-1)).toMatch(/^attempt 1 starts cold: /)
    expect(notices.at(-1)).toMatch(reason)
  })

  it.each([
    ["replaced", "pkg.py"],
    ["installed in a namespace", "space/fast.py"]
  ])("when a package was %s between the imports of two spares, and the later one reports first", async (_, file) => {
    const inSpares = (lines: string) => `import os, time
rank = os.environ["RANK"]
def wait_for(name):
    while not os.path.exists(name): time.sleep(0.02)
if b"template" in open("/proc/self/cmdline", "rb").read():${lines}`
    const job = startJob({
      "site-packages/before.py": inSpares(`\n    if rank == "0": wait_for("written")`),
      "site-packages/pkg.py": `import os, importlib.util; os.environ["RANK"]
value = "newer" if importlib.util.find_spec("space.fast") else "old"`,
      "site-packages/space/other.py": "",
      "site-packages/after.py": inSpares(`
    open(f"imported.{rank}", "w").close()
    if rank == "1": wait_for("imported.0"); time.sleep(0.3); open("reporting", "w").close()`),
      "train.py": `import before, pkg, after
from helpers import *
say(value=pkg.value)
fail_until(0)
if attempt == 0 and rank == 0:
    wait_for("imported.1")
    with open("site-packages/${file}", "w") as file: file.write(${newer})
    open("written", "w").close()
    wait_for("reporting")
    sys.exit(3)`
    })
    const { said, stderr } = await job.outcome()
    expect(
      said.map(({ value }) => value),
      stderr
    ).toEqual(["old", "old", "newer", "newer"])
  })

  it.each([
    ["an egg", "site-packages/eggs/part.egg", "import sys; sys.path.append(FILE); import part"],
    ["a native library", "site-packages/pkg.libs/libpart.so", "import ctypes; ctypes.CDLL(FILE)"],
    ["a .pth file", "site-packages/part.pth", ""]
  ])("when %s has been replaced", async (_, file, line) => {
    const make = `import os, shutil, zipfile
FILE = os.path.abspath("${file}")
def make():
    os.makedirs(os.path.dirname(FILE), exist_ok=True)
    new = str(os.getpid())
    if FILE.endswith(".so"):
        shutil.copy(next(line.split()[-1] for line in open("/proc/self/maps") if "/libm." in line or "/libm-" in line), new)
    else:
        with zipfile.ZipFile(new, "w") as egg: egg.writestr("part.py", "")
    os.replace(new, FILE)`
    const cwd = project({ "make.py": `${make}\nmake()` })
    execFileSync(python, ["make.py"], { cwd })
    const pkg = `${make.replace(file, join(cwd, file))}\n${line}\nvalue = 0`
    const env = { PYTHONPATH: `site-packages:${cwd}/site-packages` }
    const job = startJob(changed({ "site-packages/pkg.py": pkg }, "pkg.make()"), undefined, env)
    const { notices, warm } = await job.outcome()
    expect({ notices, warm }).toEqual({ notices: [expect.stringContaining(file)], warm: [false, false] })
  })

  it("when a file has been edited in place long after the template settled", async () => {
    const files = { "site-packages/pkg/__init__.py": "from .inner import value", "site-packages/pkg/inner.py": old }
    const job = startJob(changed(files, `wait_for("settled"); write("site-packages/pkg/inner.py", ${newer})`))
    await job.waitFor(/@[\s\S]*@/)
    // The template's parent, the template and two spares.
    await until("the spares", () => existsSync(join(job.cwd, "followed")) && templatesOf(job.pid).length === 4)
    job.touch("settled")
    const { said, warm } = await job.outcome()
    expect(warm).toEqual([false, false])
    expect(said.at(-1).value).toBe("newer")
  })

  it("but not when a package that nothing imports has been installed", async () => {
    const files = changed({ "site-packages/pkg.py": old }, `write("site-packages/other/__init__.py", "")`)
    expect((await startJob(files).outcome()).warm).toEqual([false, true])
  })

  it.each([
    ["ignores PYTHONPATH", `exec ${python} -E "$@"`, /does not load sitecustomize/],
    ["treats ranks differently", `DEVICE=$LOCAL_RANK exec ${python} "$@"`, /reads the rank/]
  ])("when the interpreter is a wrapper that %s", async (_, line, reason) => {
    const wrapper = join(project({ python: `#!/bin/sh\n${line}\n` }), "python")
    chmodSync(wrapper, 0o755)
    const train = "open('runs', 'a').write('x')\nfrom helpers import *\nfail_until(1)\nsay(runs=open('runs').read())"
    const { notices, said, warm } = await startJob({ "train.py": train }, undefined, { PYTHON_EXEC: wrapper }).outcome()
    expect(warm).toEqual([false, false])
    expect(notices).toEqual([expect.stringMatching(reason)])
    expect(said[0].runs).toBe("xxxx")
  })
})

describe.skipIf(lacks("python"))("the template", () => {
  it("undoes an import without doing the earlier ones again", async () => {
    const { said, warm } = await startJob({
      "site-packages/heavy.py": "import os, time; open('imports', 'a').write('x'); time.sleep(0.2); pid = os.getpid()",
      "site-packages/driver.py": "import os; device = os.open('/dev/zero', os.O_RDWR)",
      "train.py": `import heavy, driver, random\nfrom helpers import *\nfail_until(1)
say(imports=open("imports").read(), shared=heavy.pid != os.getpid(), drawn=random.random())`
    }).outcome()
    expect(warm).toEqual([false, true])
    // Once in each cold rank, and once in the template.
    expect(said).toMatchObject(Array(2).fill({ imports: "xxx", shared: true }))
    expect(said[0].drawn).not.toBe(said[1].drawn)
  })

  it("answers torch's count of the devices without opening their driver", async () => {
    const { notices, said } = await startJob({
      "site-packages/torch/__init__.py": `from . import _C, cuda
class default_generator: initial_seed = seed = int`,
      "site-packages/torch/_C.py":
        "import os\ndef _cuda_getDeviceCount(): return os.open('/dev/zero', os.O_RDWR) and 8",
      "site-packages/torch/cuda.py": "import torch\ndef device_count(): return torch._C._cuda_getDeviceCount()",
      "site-packages/torch/compiler.py": "import os, torch; devices, pid = torch.cuda.device_count(), os.getpid()",
      "train.py": `from torch import compiler, _C\nfrom helpers import *\nfail_until(1)
say(devices=compiler.devices, shared=compiler.pid != os.getpid(), own=not hasattr(_C._cuda_getDeviceCount, "__wrapped__"))`
    }).outcome()
    expect(notices).toEqual([])
    expect(said).toMatchObject(Array(2).fill({ devices: 8, shared: true, own: true }))
  })

  it("leaves out what forks cannot share, and whatever imports that", async () => {
    const stamped = (text: string) => `import os; pid = os.getpid()\n${text}`
    const names = ["driver", "base", "client", "ticker", "plugins", "scratch", "locks", "logs", "plain"]
    const { code, notices, said, stderr, warm } = await startJob(
      {
        "site-packages/driver.py": stamped("import base; device = os.open('/dev/zero', os.O_RDWR)"),
        "site-packages/base.py": stamped("import sys; sys.path.append('site-packages/bundled'); import inner"),
        "site-packages/bundled/inner.py": "",
        "site-packages/client.py": stamped("import driver"),
        "site-packages/ticker.py": stamped(
          "import threading, time; threading.Thread(target=time.sleep, args=(600,), daemon=True).start()"
        ),
        "site-packages/plugins.py": stamped("import mine"),
        "site-packages/scratch.py": stamped("import tempfile; folder = tempfile.TemporaryDirectory()"),
        "site-packages/locks.py": stamped("import multiprocessing; lock = multiprocessing.Lock()"),
        "site-packages/logs.py": stamped("import logging; logging.basicConfig()"),
        "site-packages/plain.py": stamped("try: import optional\nexcept ImportError: pass"),
        "site-packages/optional.py": "import absent",
        "site-packages/last.py": last,
        "lib/mine.py": "",
        "train.py": `import driver, base, client, ticker, plugins, scratch, locks, logs, plain, last
from helpers import *
wait_for("followed")
say(shared=[m.__name__ for m in (${names.join(", ")}) if m.pid != os.getpid()])
fail_until(1)`
      },
      undefined,
      { PYTHONPATH: "site-packages:lib" }
    ).outcome()
    expect({ code, warm }, stderr).toEqual({ code: 0, warm: [false, true] })
    expect(said[3]).toMatchObject({ shared: ["base", "plain"] })
    expect(notices.map((notice) => notice.replace(/ stays out.*?:/, ":")).sort()).toEqual([
      "client: it imports driver",
      "driver: it opens /dev/zero when imported",
      "locks: it makes a multiprocessing lock when imported",
      "logs: it sets up the root logger when imported",
      "plugins: it imports mine, which is not an installed package",
      "ticker: it starts a thread when imported"
    ])
  })
})

describe.skipIf(lacks("python"))("a restart does not wait", () => {
  it("for an import that the ranks needed only after their first collective", async () => {
    const { code, notices, warm } = await startJob({
      "site-packages/slow.py": `import time
if b"template" in open("/proc/self/cmdline", "rb").read():
    open("followed", "w").close()
    time.sleep(600)`,
      "train.py": `import regroup\nfrom helpers import *\nregroup.barrier()\nimport slow\nwait_for("followed")\nfail_until(1)`
    }).outcome()
    expect({ code, notices, warm }).toEqual({ code: 0, notices: [], warm: [false, true] })
  })
})

describe.skipIf(lacks("python"))("a warm attempt that fails before its first collective", () => {
  const job = (failsEarly: string, restarts: number) =>
    startJob(
      {
        "site-packages/pkg.py": "import os; pid = os.getpid()",
        "train.py": `import pkg, regroup\nfrom helpers import *
if ${failsEarly}: raise RuntimeError("too early")
regroup.barrier()
fail_until(3)`
      },
      [`--max-restarts=${restarts}`, "train.py"]
    ).outcome()

  it("is retried cold for free, and the job stays cold if that helps", async () => {
    const { code, notices, stderr, warm } = await job("pkg.pid != os.getpid()", 2)
    expect({ code, warm }, stderr).toEqual({ code: 0, warm: [false, true, false, false] })
    expect(notices).toEqual([
      "attempt 2 starts cold: the last warm start failed before its first collective",
      "attempt 3 starts cold: a warm start failed before its first collective, and a cold one did not"
    ])
  })

  it("is free only once a job", async () => {
    const { code, warm } = await job("attempt > 0", 3)
    expect({ code, warm }).toEqual({ code: 1, warm: [false, true, false, true, true] })
  })

  it("is not free if no cold attempt got further", async () => {
    const { code, warm } = await job("True", 1)
    expect({ code, warm }).toEqual({ code: 1, warm: [false, true] })
  })
})
