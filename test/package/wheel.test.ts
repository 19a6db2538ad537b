import { execFile } from "node:child_process"
import {
  cpSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  readFileSync,
  readlinkSync,
  rmSync,
  symlinkSync,
  writeFileSync
} from "node:fs"
import { tmpdir } from "node:os"
import { basename, join } from "node:path"
import { promisify } from "node:util"
import { afterAll, beforeAll, describe, expect, it } from "vitest"
import { platformTag } from "../../scripts/support/platform.mjs"
import { readEvents, regroup, root, start, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"

const exec = promisify(execFile)
const { version } = JSON.parse(readFileSync(join(root, "package.json"), "utf8"))

describe("the platform tag", () => {
  const listing = (libraries: ReadonlyArray<string>, symbols: ReadonlyArray<string>) =>
    [
      ...["linux-vdso.so.1 (0x1)", "/lib64/ld-linux-x86-64.so.2 (0x2)"].map((line) => `\t${line}`),
      ...libraries.map((name) => `\t${name} => /lib/${name} (0x3)`),
      "\n\tVersion information:\n\t/usr/bin/node:",
      ...symbols.map((symbol) => `\t\tlibc.so.6 (${symbol}) => /lib/libc.so.6`),
      "\t/lib/libstdc++.so.6:\n\t\tlibc.so.6 (GLIBC_2.36) => /lib/libc.so.6"
    ].join("\n")

  it("is that of the binary's newest symbol, and not of the machine", () => {
    expect(platformTag(listing(["libc.so.6"], ["GLIBC_2.4", "GLIBCXX_3.4.9"]), "x64")).toBe("manylinux_2_28_x86_64")
    expect(platformTag(listing(["libc.so.6"], ["GLIBC_2.34", "GLIBC_2.9"]), "arm64")).toBe("manylinux_2_34_aarch64")
  })

  it("is refused where it would be untrue", () => {
    expect(() => platformTag(listing(["libcrypto.so.3", "libuv.so.1"], []), "x64")).toThrow(
      "libcrypto.so.3, libuv.so.1"
    )
    expect(() => platformTag(listing([], ["GLIBCXX_3.4.30"]), "x64")).toThrow("GLIBCXX_3.4.30")
    expect(() => platformTag("", "x64")).toThrow("not for glibc")
  })
})

const files = {
  "job.py": `
import os, sys, regroup
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise ValueError("bad batch")
print(sys.prefix, regroup.broadcast(regroup.__version__))`,
  "wait.py": "import time; print('up'); time.sleep(1000)"
}

describe.skipIf(lacks("python"))("the wheel, installed with no index and run with no Node", () => {
  const folder = mkdtempSync(join(tmpdir(), "regroup-wheel-"))
  const [prefix, tools] = [join(folder, "env"), join(folder, "tools")]
  const [command, ownPython] = [join(prefix, "bin/regroup"), join(prefix, "bin/python")]
  const env = { PATH: tools, PYTHON_EXEC: "", VIRTUAL_ENV: "", CONDA_PREFIX: "" }
  let [wheel, packages] = ["", ""]

  beforeAll(async () => {
    const text = async (program: string, ...args: Array<string>) =>
      (await exec(program, args, { cwd: root })).stdout.trim()
    wheel = (await text("npm", "run", "wheel")).split("\n").at(-1) ?? ""
    await text(python, "-m", "venv", prefix)
    await text(ownPython, "-m", "pip", "install", "--no-index", wheel)
    packages = await text(ownPython, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))")
    mkdirSync(tools)
    for (const name of readdirSync("/usr/bin"))
      if (!/^(node|np[mx])/.test(name)) symlinkSync(join("/usr/bin", name), join(tools, name))
  })
  afterAll(() => rmSync(folder, { recursive: true }))

  const run = async (cwd: string, program: string, line: string, more = {}) => {
    const { code, stderr, stdout } = await start(program, line.split(" "), { cwd, env: { ...env, ...more } }).finished
    expect(code, stdout + stderr).toBe(0)
    expect(stderr).not.toContain("regroup: warning")
    return stdout
  }

  it("has the package's version, the licences and a code cache", () => {
    expect(basename(wheel)).toMatch(new RegExp(`^effect_regroup-${version}-py3-none-manylinux_2_\\d+_\\w+\\.whl$`))
    const licence = (name: string) =>
      readFileSync(join(packages, `effect_regroup-${version}.dist-info/licenses`, name), "utf8")
    expect(licence("LICENSE")).toContain("Apache License")
    expect(licence("LICENSE.node")).toMatch(/Node.js is licensed.*ICU.*OpenSSL/s)
    expect(licence("NOTICES")).toMatch(/^@effect\/cli .*^effect .*^uplot /ms)
    expect(readdirSync(join(packages, "regroup/dist/cli")).filter((file) => file.endsWith(".cache"))).toHaveLength(1)
  })

  it("restarts warm on its own Python, and has every command", async () => {
    const cwd = workspace(files)
    const job = "--max-restarts=1 --warm=on --run-dir=.regroup/run job.py"
    expect(await run(cwd, command, job)).toBe(`${prefix} ${version}\n`)
    expect(readEvents(join(cwd, ".regroup/run")).findLast(({ _tag }) => _tag === "RankStarted").warm).toBe(true)
    expect(await run(cwd, ownPython, "-m regroup --version")).toBe(`${version}\n`)
    expect(await run(cwd, command, "doctor")).toContain(`${ownPython} is Python`)
    expect(await run(cwd, command, "wrap --max-restarts=1 -- torchrun job.py")).toBe(`${prefix} ${version}\n`)
    const chaos = "chaos --faults=1 --kinds=disk --stall=0.1 --ready-after=0.2 -- wait.py"
    for (const line of ["status", "runs", "logs", "report", "demo --no-faults", chaos]) await run(cwd, command, line)
  })

  it("gives way to an active environment, and lends that none of its other packages", async () => {
    const cwd = workspace({
      "which.py": "import sys; print(sys.prefix, [p for p in sys.path if 'regroup-wheel' in p])"
    })
    const other = join(cwd, "other")
    await exec(python, ["-m", "venv", "--without-pip", other])
    expect(await run(cwd, command, "which.py", { VIRTUAL_ENV: other })).toBe(`${other} []\n`)
  })

  it("launches a function", async () => {
    const cwd = workspace({ "main.py": "import regroup; print(regroup.launch(lambda: 7, num_processes=2))" })
    expect(await run(cwd, ownPython, "main.py")).toBe("[7, 7]\n")
  })

  it("runs a TypeScript worker with the tsx of its project", async () => {
    const cwd = workspace({ "job.ts": "console.log('typed' as string)" })
    expect((await start(command, ["job.ts"], { cwd, env }).finished).stderr).toContain(
      "Install it in the worker's project"
    )
    symlinkSync(join(root, "node_modules"), join(cwd, "node_modules"))
    expect(await run(cwd, command, "job.ts")).toBe("typed\n")
  })

  it("becomes the supervisor, which a signal then reaches", async () => {
    const job = start(command, ["wait.py"], { cwd: workspace(files), env })
    await job.waitFor(/^up/m)
    expect(readlinkSync(`/proc/${job.pid}/exe`)).toBe(join(packages, "regroup/bin/node"))
    job.child.kill("SIGTERM")
    expect((await job.finished).code).toBe(143)
  })

  it.skipIf(lacks("mounts"))("works from a read-only environment", async () => {
    const script = `mount --bind -o ro ${prefix} ${prefix} && exec ${command} --max-restarts=1 --warm=on job.py`
    const cwd = workspace({ ...files, "readonly.sh": script })
    expect(await run(cwd, "/usr/bin/unshare", "-Urm sh readonly.sh")).toBe(`${prefix} ${version}\n`)
  })
})

describe.skipIf(lacks("python"))("another version of the Python package", () => {
  const withOldCopy = (files: Record<string, string>) => {
    const cwd = workspace(files)
    const main = join(cwd, "old/regroup/__init__.py")
    cpSync(join(root, "python/regroup"), join(cwd, "old/regroup"), { recursive: true })
    writeFileSync(main, readFileSync(main, "utf8").replace(`"${version}"`, '"0.0.7"'))
    return { cwd, env: { PYTHONPATH: join(cwd, "old") } }
  }

  it("is named once where the ranks' Python has it, and the ranks get the supervisor's", async () => {
    const options = withOldCopy({ "job.py": "import regroup; print(regroup.__version__ + '\\n', end='')" })
    const { stderr, stdout } = await regroup(["--nproc-per-node=2", "job.py"], options).finished
    expect(stdout).toBe(`${version}\n`.repeat(2))
    expect(stderr.match(/has version .*? is version [\d.]+\d/g)).toEqual([
      `has version 0.0.7 of the package regroup, but the supervisor is version ${version}`
    ])
  })

  it("is named where it launches a function", async () => {
    const { cwd, env } = withOldCopy({ "main.py": "import regroup; regroup.launch(int, num_processes=1)" })
    symlinkSync(join(root, "dist/cli/bin.js"), join(cwd, "regroup"))
    const { code, stderr } = await start(python, ["main.py"], {
      cwd,
      env: { ...env, PATH: `${cwd}:${process.env.PATH}` }
    }).finished
    expect(code, stderr).toBe(0)
    expect(stderr).toContain(
      `runs version 0.0.7 of the Python package regroup, but the supervisor is version ${version}`
    )
  })

  it("is named by the package itself where the supervisor on PATH is 0.1.0, which names none", async () => {
    const { cwd, env } = withOldCopy({ "main.py": "import regroup; regroup.launch(int, num_processes=1)" })
    mkdirSync(join(cwd, "first/dist/cli"), { recursive: true })
    writeFileSync(join(cwd, "first/package.json"), '{ "version": "0.1.0" }')
    writeFileSync(join(cwd, "first/dist/cli/bin.js"), "", { mode: 0o755 })
    symlinkSync(join(cwd, "first/dist/cli/bin.js"), join(cwd, "regroup"))
    const { stderr } = await start(python, ["main.py"], { cwd, env: { ...env, PATH: `${cwd}:${process.env.PATH}` } })
      .finished
    expect(stderr).toContain(`the Python package regroup is 0.0.7, but the supervisor in ${cwd}/first/ is 0.1.0`)
  })
})
