import { closeSync, mkdirSync, openSync, readFileSync, statSync, symlinkSync } from "node:fs"
import { hostname } from "node:os"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import * as Effect from "effect/Effect"
import { regroup, until, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"
import { rawWorker, startGroup } from "./group.js"

const run = (main: string, flags: Array<string>, options = {}) => {
  const cwd = workspace({ "main.py": `import os, sys, time\nrank = int(os.environ["RANK"])\n${main}` })
  const job = regroup(["--run-dir", "run", ...flags, "main.py"], { cwd, ...options })
  return { ...job, file: (name: string) => join(cwd, "run/attempt_0", name) }
}

describe.skipIf(lacks("python"))("output", () => {
  it("is kept byte for byte, and reaches the console in whole lines", async () => {
    const main = `
for size in [1, 70000] * 20:
    sys.stdout.write(str(rank) * size)
    sys.stdout.write("\\n")
os.write(2, bytes(range(256)))`
    const job = run(main, ["--nproc-per-node", "3"])
    const { code, stdout } = await job.finished
    expect(code).toBe(0)
    const own = (rank: number) => `${rank}\n${`${rank}`.repeat(70000)}\n`.repeat(20)
    expect(stdout.split("\n").sort()).toEqual([0, 1, 2].map(own).join("").split("\n").sort())
    expect(readFileSync(job.file("2/stdout.log"), "utf8")).toBe(own(2))
    expect([...readFileSync(job.file("1/stderr.log"))]).toEqual([...Array(256).keys()])
  })

  it("follows torchrun's redirects, tee, filters and prefix", async () => {
    const main = 'print("loss", rank); print("other", rank); print("err", rank, file=sys.stderr)'
    const flags = "--nproc-per-node 3 -r 0:2 -t 1:3,2:3 --local-ranks-filter 0,1 --duplicate-stdout-filters loss"
    const job = run(main, flags.split(" "), { env: { TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE: "<$role_name·$rank>" } })
    const { stderr, stdout } = await job.finished
    expect(stdout.trim().split("\n").sort()).toEqual(["<default·1>loss 1", "<default·1>other 1", "loss 0", "other 0"])
    expect(stderr.match(/.*err \d/g)).toEqual(["<default·1>err 1"])
    expect(readFileSync(job.file("filtered_stdout.log"), "utf8")).toBe("<default·1>loss 1\n")
    expect(readFileSync(job.file("2/stderr.log"), "utf8")).toBe("err 2\n")
  })

  it("names the host in a prefix, and has the time on Regroup's own lines if they go to a file", async () => {
    const file = join(workspace(), "slurm.out")
    const fd = openSync(file, "a")
    // biome-ignore lint/suspicious/noTemplateCurlyInString: this is torchrun's syntax
    const env = { TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE: "[${hostname}:${rank}] ", TZ: "Asia/Kolkata" }
    const from = Date.now()
    const job = run('print("regroup: mine"); sys.exit(3)', ["--tee", "3"], { env, stdio: ["ignore", fd, fd] })
    closeSync(fd)
    await job.finished
    const text = readFileSync(file, "utf8")
    expect(text).toContain(`[${hostname()}:0] regroup: mine\n`)
    const [, day, time] = /^regroup: the job failed .* \[(\S+) (\S+)\]$/m.exec(text) ?? expect.fail(text)
    expect(Date.parse(`${day}T${time}+05:30`)).toSatisfy((at: number) => at > from - 1000 && at <= Date.now())
  })

  it("keeps the start and the end of a log within --max-log-size, and all of it on the console", async () => {
    const main = 'for n in range(20_000): print("line", n)'
    const job = run(main, ["--max-log-size", "10kB", "--tee", "1", "--duplicate-stdout-filters", "line"])
    expect((await job.finished).stdout.split("\n")).toHaveLength(20_001)
    for (const name of ["0/stdout.log", "filtered_stdout.log"]) {
      const log = readFileSync(job.file(name), "utf8").replaceAll("[default0]:", "")
      expect(statSync(job.file(name)).size).toBeLessThanOrEqual(10_000)
      const [start = "", end = "", ...more] = log.split("\n[regroup: output was left out here: see --max-log-size]\n")
      const lines = Array.from({ length: 20_000 }, (_, n) => `line ${n}\n`).join("")
      // The start is cut at a byte, which may be inside a prefix.
      expect(lines.startsWith(start.slice(0, start.lastIndexOf("\n"))) && lines.endsWith(`\n${end}`)).toBe(true)
      expect([start.length > 1000, end.length > 1000, more]).toEqual([true, true, []])
    }
  })

  it("lets breakpoint() prompt and listen", async () => {
    const job = run("answer = 6 * 7\nbreakpoint()\npass", [], { stdio: "pipe" })
    await job.waitFor(/\(Pdb\) /)
    job.child.stdin?.write("p answer\ncontinue\n")
    expect(await job.finished).toMatchObject({ code: 0, stdout: expect.stringContaining("(Pdb) 42") })
  })

  const megabytes = 200
  const flood = `for _ in range(${megabytes} * 16): os.write(1, (b"x" * 63 + b"\\n") * 1024)`

  it("survives a closed pipe", async () => {
    const job = run(flood, [])
    job.child.stdout?.destroy()
    expect((await job.finished).code).toBe(0)
    expect(statSync(job.file("0/stdout.log")).size).toBe(megabytes << 20)
  })

  it("survives a pipe that nobody reads, in bounded memory", async () => {
    const job = run(`${flood}\nprint("written", file=sys.stderr)\nsys.stdin.read()`, [], { stdio: "pipe" })
    job.child.stdout?.pause()
    await job.waitFor(/written/)
    const peak = Number(readFileSync(`/proc/${job.pid}/status`, "utf8").match(/VmHWM:\s*(\d+)/)?.[1])
    expect(peak / 1024).toBeLessThan(megabytes)
    job.child.stdout?.resume()
    job.child.stdin?.end()
    expect(await job.finished).toMatchObject({ code: 0, stderr: expect.stringContaining("output is skipped") })
    expect(statSync(job.file("0/stdout.log")).size).toBe(megabytes << 20)
  })

  it.scopedLive("costs logs and one warning on a full disk, not the job", () =>
    Effect.gen(function* () {
      const runDir = workspace()
      mkdirSync(join(runDir, "attempt_0/0"), { recursive: true })
      symlinkSync("/dev/full", join(runDir, "attempt_0/0/stdout.log"))
      const group = yield* startGroup({ ...rawWorker("for step in range(50000): print(step)"), runDir })
      expect(yield* group.next("Exited")).toMatchObject({ code: 0, lastOutput: expect.stringMatching(/49999$/) })
      yield* Effect.promise(() => until("a warning", () => group.notices.length > 0))
      expect(group.notices).toEqual([expect.stringContaining("no space left")])
    })
  )
})
