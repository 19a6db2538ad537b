import { execFileSync, spawnSync } from "node:child_process"
import { describe, expect, it } from "vitest"
import { lacks, python } from "../support/tools.js"
import { project, startJob } from "./support.js"

/** `home` says where the module was imported: in the template, in the rank's spare, or by the rank itself. */
const module = (text: string) => `import os
pid, early = os.getpid(), b"template" in open("/proc/self/cmdline", "rb").read()
def home(): return "rank" if not early else "spare" if pid == os.getpid() else "template"
${text}
if early and os.getppid() != pid: open(f"prepared.{__name__}.{pid}", "w").close()
`

interface Case {
  readonly pkg: string
  /** The script's lines up to and with its import of `pkg`. */
  readonly top?: string
  readonly value?: string
  readonly attempts?: number
  /** How many processes must have imported `pkg` in advance before an attempt fails. */
  readonly prepared?: number
  readonly files?: Record<string, string>
}

const play = async ({ attempts = 2, files, pkg, prepared = 0, top = "import pkg", value = "pkg.value" }: Case) => {
  const { code, said, stderr, ...rest } = await startJob({
    "site-packages/base.py": module(""),
    "site-packages/pkg.py": module(`import base\n${pkg}`),
    ...files,
    "train.py": `from helpers import *
${top}
import base, glob
say(value=${value}, home=pkg.home(), base=base.home())
while len(glob.glob("prepared.pkg.*")) < ${prepared}: time.sleep(0.02)
fail_until(${attempts - 1})`
  }).outcome()
  expect(code, stderr).toBe(0)
  const last = said.slice(-2)
  const values = said.map(({ value }) => value)
  return { ...rest, values, homes: last.map(({ home }) => home), bases: last.map(({ base }) => base) }
}

const native = "import ctypes; get = ctypes.CDLL(None).getenv; get.restype = ctypes.c_char_p"
const twice = <A>(values: ReadonlyArray<A>) => [...values, ...values]

describe.skipIf(lacks("python"))("a warm restart", () => {
  it.each<[string, Case, unknown]>([
    [
      "a variable that the script sets",
      { pkg: "value = os.getenv('TUNING')", top: "os.environ['TUNING'] = 'a\\tb é'; import pkg" },
      "a\tb é"
    ],
    [
      "one that native code reads",
      { pkg: `${native}; value = get(b"TUNING").decode()`, top: "os.environ['TUNING'] = 'fast'; import pkg" },
      "fast"
    ],
    [
      "one that the script removes",
      { pkg: "value = os.getenv('PATH')", top: "del os.environ['PATH']; import pkg" },
      null
    ],
    [
      "one that it sets only afterwards",
      { pkg: "value = os.getenv('TUNING')", top: "import pkg; os.environ['TUNING'] = 'late'; import pkg" },
      null
    ],
    [
      "the script's own view of what it sets",
      {
        pkg: "os.getenv('TUNING')",
        top: "before = os.getenv('TUNING'); os.environ['TUNING'] = 'a'; import pkg",
        value: "before"
      },
      null
    ],
    [
      "what a package sets over the script",
      {
        pkg: "os.environ['TUNING'] = 'theirs'",
        top: "os.environ['TUNING'] = 'mine'; import pkg",
        value: "os.environ['TUNING']"
      },
      "theirs"
    ],
    [
      "a variable that is new in each attempt, and that no package reads",
      { pkg: `${native}; value = 1`, top: "os.environ['STAMP'] = str(time.time()); import pkg" },
      1
    ],
    [
      "one whose name a package that can start programs only mentions",
      {
        pkg: "import subprocess; value = start_time = 1; lookup = lambda: os.getenv('START_TIME')",
        top: "os.environ['START_TIME'] = str(time.time()); import pkg"
      },
      1
    ],
    ["a walk that looks at every value", { pkg: "value = any(v == 'no such' for v in os.environ.values())" }, false],
    [
      "the type of what a package has copied",
      { pkg: "kept = dict(os.environ)", value: "list({type(s).__name__ for s in (*pkg.kept, *pkg.kept.values())})" },
      ["str"]
    ],
    ["a walk for a prefix", { pkg: "value = [k for k, v in os.environ.items() if k.startswith('BAR_')]" }, []],
    ["a list of the names", { pkg: "names = sorted(os.environ); value = 'PATH' in names" }, true],
    [
      "an environment that is cleared and restored",
      {
        pkg: "kept = os.environ.copy(); os.environ.clear(); os.environ.update(kept); del kept",
        top: "kept = dict(os.environ); os.environ.clear(); os.environ.update(kept); import pkg",
        value: "os.environ['RANK'] == str(rank) and os.environ['REGROUP_ATTEMPT'] == str(attempt)"
      },
      true
    ],
    [
      "a copy that a package keeps",
      { pkg: "kept = dict(os.environ)", value: "[pkg.kept[v] == os.environ[v] for v in ('RANK', 'MASTER_PORT')]" },
      [true, true]
    ]
  ])("shares a package, and is true to %s", async (_, one, value) => {
    expect(await play(one)).toMatchObject({
      warm: [false, true],
      notices: [],
      homes: ["template", "template"],
      values: Array(4).fill(value)
    })
  })

  it.each<[string, Case, ReadonlyArray<unknown>]>([
    ["reads its rank", { pkg: "value = os.environ['RANK']" }, ["0", "1"]],
    ["reads it from a copy", { pkg: "value = dict(os.environ).get('LOCAL_RANK')" }, ["0", "1"]],
    [
      "picks it from a walk",
      { pkg: "value = [v for k, v in os.environ.items() if k.startswith('ROLE_R')]" },
      [["0"], ["1"]]
    ],
    [
      "makes a number of it in a walk",
      { pkg: "value = [int(v) for k, v in os.environ.items() if k == 'KNAR'[::-1]]" },
      [[0], [1]]
    ],
    [
      "finds it in lower case",
      { pkg: "value = {k.lower(): v.strip() for k, v in os.environ.items()}['rank']" },
      ["0", "1"]
    ],
    ["asks the C library for it", { pkg: `${native}; value = get(b"RANK").decode()` }, ["0", "1"]],
    ["asks a shell for it", { pkg: "with os.popen('echo $LOCAL_RANK') as out: value = int(out.read())" }, [0, 1]],
    [
      "walks for a prefix that it has made up, as tqdm does",
      {
        pkg: "value = [v for k, v in os.environ.items() if k.startswith('bar'.upper() + '_')]",
        top: "if rank == 1: os.environ['BAR_OFF'] = '1'\nimport pkg"
      },
      [[], ["1"]]
    ],
    [
      "imports one that does",
      { pkg: "from inner import value", files: { "site-packages/inner.py": "import os; value = os.getenv('RANK')" } },
      ["0", "1"]
    ],
    [
      "reads what only one rank sets",
      { pkg: "value = os.getenv('TUNING')", top: "if rank == 1: os.environ['TUNING'] = 'quiet'\nimport pkg" },
      [null, "quiet"]
    ],
    [
      "walks for what only one rank sets",
      {
        pkg: "value = [v for k, v in os.environ.items() if k.startswith('BAR_')]",
        top: "if rank == 1: os.environ['BAR_OFF'] = '1'\nimport pkg"
      },
      [[], ["1"]]
    ],
    [
      "reads its rank, and what a shared package has set",
      {
        pkg: "import setter; value = os.environ['RANK'] + os.environ['TUNING']",
        files: { "site-packages/setter.py": "import os; os.environ['TUNING'] = 'x'" }
      },
      ["0x", "1x"]
    ]
  ])("leaves a package that %s to each rank's spare", async (_, one, values) => {
    const { homes, ...outcome } = await play({ ...one, prepared: 2 })
    expect(outcome).toMatchObject({ warm: [false, true], notices: [], bases: ["template", "template"] })
    expect(outcome.values).toEqual(twice(values))
    expect(homes).toEqual(["spare", "spare"])
  })

  describe.skipIf(spawnSync("cc", ["--version"]).error)("with an extension module", () => {
    /** The text of a package whose value is the C expression's. */
    const compiled = (expression: string) => {
      const cwd = project({
        "site-packages/fast.c": `#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fast"};
PyMODINIT_FUNC PyInit_fast(void) {
  PyObject *module = PyModule_Create(&definition);
  PyModule_AddStringConstant(module, "value", ${expression});
  return module;
}`
      })
      const headers = execFileSync(python, ["-c", "import sysconfig; print(sysconfig.get_path('include'), end='')"])
      const folder = `${cwd}/site-packages`
      execFileSync("cc", ["-shared", "-fPIC", `-I${headers}`, "-o", "fast.so", "fast.c"], { cwd: folder })
      return `import sys; sys.path.append("${folder}"); from fast import value`
    }

    it("leaves one that reads its rank to the spares", async () => {
      expect(await play({ pkg: compiled('getenv("LOCAL_RANK")'), prepared: 2 })).toMatchObject({
        values: twice(["0", "1"]),
        homes: ["spare", "spare"]
      })
    })

    it("does not take the end of a word for a variable, nor a plain word in a large library", async () => {
      const top = "os.environ['START_TIME'] = os.environ['SEED'] = str(time.time()); import pkg"
      const pkg = compiled(
        `getenv("NONE") ? "PROFILE_START_TIME" : getenv("NOR") ? "SEED" : "${"x".repeat(300_000)}" + 299999`
      )
      expect(await play({ pkg, top })).toMatchObject({
        notices: [],
        homes: ["template", "template"]
      })
    })
  })

  it("keeps a package in a rank's spare when another rank begins to import it", async () => {
    const { said } = await startJob({
      "site-packages/pkg.py": module(`os.environ["RANK"]
if early and os.path.exists("taught"): open(f"again.{os.environ['RANK']}", "w").close()`),
      "train.py": `from helpers import *
import glob
if rank <= attempt:
    if (attempt, rank) == (1, 1): open("taught", "w").close()
    import pkg
    say(home=pkg.home())
while not glob.glob("prepared.pkg.*"): time.sleep(0.02)
if attempt == 1: wait_for("again.1")
fail_until(2)`
    }).outcome()
    expect(said.map(({ home }) => home)).toEqual(["rank", "spare", "rank", "spare", "spare"])
  })

  it("leaves a package that reads the attempt to the rank, and shares what that imports", async () => {
    expect(await play({ pkg: "value = os.environ['TORCHELASTIC_RESTART_COUNT']" })).toMatchObject({
      warm: [false, true],
      notices: [expect.stringMatching(/^pkg stays out.*it reads TORCHELASTIC_RESTART_COUNT when imported/)],
      values: ["0", "0", "1", "1"],
      homes: ["rank", "rank"],
      bases: ["template", "template"]
    })
  })
})

describe.skipIf(lacks("python"))("a warm rank that does not set what the last one did", () => {
  const pkg = "value = os.getenv('TUNING')"
  const inner = { "site-packages/outer/__init__.py": "", "site-packages/outer/pkg.py": module(pkg) }

  it.each<[string, Case, ReadonlyArray<unknown>]>([
    ["sets another value", { pkg, top: "os.environ['TUNING'] = 'b' if attempt else 'a'; import pkg" }, ["a", "b"]],
    ["sets none", { pkg, top: "if not attempt: os.environ['TUNING'] = 'a'\nimport pkg" }, ["a", null]],
    ["sets a new one", { pkg, top: "if attempt: os.environ['TUNING'] = 'b'\nimport pkg" }, [null, "b"]],
    ["sets it too late", { pkg, top: "if attempt: import pkg\nos.environ['TUNING'] = 'a'; import pkg" }, ["a", null]],
    [
      "overrides a package's default",
      {
        pkg: "value = os.environ.setdefault('TUNING', 'a')",
        top: "if attempt: os.environ['TUNING'] = 'b'\nimport pkg"
      },
      ["a", "b"]
    ],
    [
      "changes what native code reads",
      {
        pkg: `${native}; value = get(b"TUNING").decode()`,
        top: "os.putenv('TUNING', 'b' if attempt else 'a'); import pkg"
      },
      ["a", "b"]
    ],
    [
      "imports with importlib",
      {
        pkg,
        top: "import importlib; os.environ['TUNING'] = 'b' if attempt else 'a'; pkg = importlib.import_module('pkg')"
      },
      ["a", "b"]
    ],
    [
      "takes the module from its package",
      { pkg, files: inner, top: "import outer; os.environ['TUNING'] = 'b' if attempt else 'a'; from outer import pkg" },
      ["a", "b"]
    ]
  ])("starts again cold if it %s, and the template learns", async (_, one, [first, later]) => {
    expect(await play({ ...one, attempts: 3 })).toMatchObject({
      warm: [false, false, true],
      notices: [
        expect.stringMatching(/^attempt 1 starts cold: the script has not set TUNING as it had when .*pkg was/)
      ],
      values: [first, first, later, later, later, later],
      homes: ["template", "template"]
    })
  })

  it("gives up on the package, and not on the rest, if it never sets the same", async () => {
    expect(
      await play({ pkg, top: "import base; os.environ['TUNING'] = str(attempt); import pkg", attempts: 4 })
    ).toMatchObject({
      warm: [false, false, false, true],
      values: ["0", "0", "1", "1", "2", "2", "3", "3"],
      homes: ["rank", "rank"],
      bases: ["template", "template"]
    })
  })

  it.each([
    ["after its first collective", "regroup.barrier(); load()"],
    ["in a fork", "child = multiprocessing.get_context('fork').Process(target=load); child.start(); child.join()"]
  ])("restarts the job for free if it finds that out %s", async (_, line) => {
    const train = `import multiprocessing, regroup
from helpers import *
def load():
    os.environ["TUNING"] = "b" if attempt else "a"
    import pkg
    say(value=pkg.value)
${line}
fail_until(1)`
    const job = startJob({ "site-packages/pkg.py": module(pkg), "train.py": train }, ["--max-restarts=1", "train.py"])
    const { attempts, code, said, stderr } = await job.outcome()
    expect(code, stderr).toBe(0)
    expect(attempts[1].failure.message).toMatch(/has not set TUNING as it had when pkg was/)
    expect(said.map(({ attempt, value }) => [attempt, value])).toEqual([
      [0, "a"],
      [0, "a"],
      [2, "b"],
      [2, "b"]
    ])
  })
})
