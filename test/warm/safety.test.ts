import { chmodSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { lacks, python } from "../support/tools.js"
import { project, startJob } from "./support.js"

const ending = "\nfrom helpers import *\nsay(value=pkg.value)\nfail_until(1)"
const reads = (expression: string) => ({ "site-packages/pkg.py": `import os; value = ${expression}` })

describe.skipIf(lacks("python"))("a restart is cold, with its reason", () => {
  it.each<[string, Record<string, string>, ReadonlyArray<unknown>, RegExp]>([
    [
      "when the script sets a variable before its imports",
      { ...reads("os.getenv('TUNING')"), "train.py": `import os\nos.environ["TUNING"] = "fast"\nimport pkg${ending}` },
      ["fast", "fast"],
      /the script sets TUNING before it imports pkg/
    ],
    [
      "when only one rank does",
      {
        ...reads("os.getenv('TUNING')"),
        "train.py": `import os\nif os.environ["RANK"] == "1": os.environ["TUNING"] = "quiet"\nimport pkg${ending}`
      },
      [null, "quiet"],
      /the script sets TUNING before it imports pkg/
    ],
    [
      "when a package reads its rank",
      { ...reads("os.environ.get('LOCAL_RANK', '0')"), "train.py": `import pkg${ending}` },
      ["0", "1"],
      /pkg reads LOCAL_RANK when it is imported/
    ],
    [
      "when a package demands its rank",
      { ...reads("os.environ['RANK']"), "train.py": `import pkg${ending}` },
      ["0", "1"],
      /pkg reads RANK when it is imported/
    ],
    [
      "when a package reads its rank from a copy of the environment",
      { ...reads("dict(os.environ).get('RANK')"), "train.py": `import pkg${ending}` },
      ["0", "1"],
      /pkg reads RANK when it is imported/
    ],
    [
      "when a package has been upgraded",
      {
        ...reads("1"),
        "train.py": `import os, time, pkg
from helpers import *
say(value=pkg.value)
fail_until(0)
if attempt == 0 and rank == 0:
    wait_for("followed")
    open(pkg.__file__, "w").write("value = 'upgraded'")
    sys.exit(3)`,
        "site-packages/pkg.py": `import os; value = 1\nif b"template" in open("/proc/self/cmdline", "rb").read(): open("followed", "w").close()`
      },
      ["upgraded", "upgraded"],
      /pkg.py has changed/
    ],
    [
      "when a module of the user's takes a package's name",
      {
        ...reads("'installed'"),
        "train.py": `import pkg\nfrom helpers import *\nsay(value=pkg.value)\nfail_until(0)
if attempt == 0 and rank == 0:
    open("pkg.py", "w").write("value = 'own'")
    sys.exit(3)`
      },
      ["own", "own"],
      /own module pkg/
    ]
  ])("%s", async (_, files, values, reason) => {
    const { code, notices, said, stderr, warm } = await startJob(files).outcome()
    expect({ code, warm }, stderr).toEqual({ code: 0, warm: [false, false] })
    expect(said.slice(2).map(({ value }) => value)).toEqual(values)
    expect(notices.at(-1)).toMatch(/^attempt 1 starts cold: /)
    expect(notices.at(-1)).toMatch(reason)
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
  it("leaves out what forks cannot share, and whatever imports that", async () => {
    const stamped = (text: string) => `import os; pid = os.getpid()\n${text}`
    const names = ["driver", "base", "client", "ticker", "plugins", "scratch", "locks", "logs", "tuned", "plain"]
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
        "site-packages/plain/__init__.py": stamped("size = os.environ['WORLD_SIZE']"),
        "site-packages/plain/lazy.py": "import os; mode = os.getenv('TUNING')",
        "site-packages/tuned.py": stamped(""),
        "lib/mine.py": "",
        "train.py": `import driver, base, client, ticker, plugins, scratch, locks, logs, plain
from helpers import *
os.environ["TUNING"] = "fast"
import tuned, plain.lazy
say(mode=plain.lazy.mode, shared=[m.__name__ for m in (${names.join(", ")}) if m.pid != os.getpid()])
fail_until(1)`
      },
      undefined,
      { PYTHONPATH: "site-packages:lib" }
    ).outcome()
    expect({ code, warm }, stderr).toEqual({ code: 0, warm: [false, true] })
    expect(said[3]).toMatchObject({ mode: "fast", shared: ["base", "plain"] })
    expect(notices.map((notice) => notice.replace(/ stays out.*?:/, ":")).sort()).toEqual([
      "client: it imports driver",
      "driver: it opens /dev/zero when imported",
      "locks: it makes a multiprocessing lock when imported",
      "logs: it sets up the root logger when imported",
      "plain.lazy: it reads TUNING when imported, which the script sets first",
      "plugins: it imports mine, which is not an installed package",
      "scratch: it makes a temporary file or folder when imported",
      "ticker: it starts a thread when imported",
      "tuned: the script sets TUNING before it imports it"
    ])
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
