import { existsSync, readFileSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { describe, expect, it } from "vitest"
import { descendantsNamed, descendantsOf } from "../support/descendants.js"
import { isAlive, regroup, start, until, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

/** Each rank starts children that get away in different ways, then does as the file `order` says. */
const tree = `
import os, signal, subprocess, sys, time
rank = os.environ["RANK"]
nap = ["sleep", "1000"]
pids = [
    os.getpid(),
    subprocess.Popen(nap).pid,
    subprocess.Popen(nap, start_new_session=True).pid,
    subprocess.Popen(["/bin/sleep", "1000"], env={}).pid,
    int(subprocess.check_output("env -i setsid /bin/sleep 1000 > /dev/null & echo $!", shell=True)),
    int(subprocess.check_output("setsid sleep 1000 > /dev/null 2>&1 & echo $!", shell=True)),
]
if "stubborn" in sys.argv:
    for name in (signal.SIGINT, signal.SIGTERM): signal.signal(name, lambda number, _: print("got", number))
    pids.append(subprocess.Popen(["/bin/sleep", "1000"], env={}, start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid)
print("socket", os.environ["REGROUP_SOCKET"])
print("pids", *pids)
while not os.path.exists("order"): time.sleep(0.02)
if "crash" in sys.argv: os._exit(1) if rank == "1" else time.sleep(1000)
`

const startTree = async (flags: Array<string>, ...args: Array<string>) => {
  const cwd = workspace({ "main.py": tree })
  const bystander = start("sleep", ["1000"], { detached: true })
  const job = regroup(["--nproc-per-node", "2", "--shutdown-timeout", "1000", ...flags, "main.py", ...args], { cwd })
  await job.waitFor(/pids .*\n[\s\S]*pids .*\n/)
  const reported = [...job.output().matchAll(/pids (.*)/g)].flatMap(([, list]) => list?.split(" ").map(Number) ?? [])
  const pids = [...new Set([...reported, ...descendantsOf(job.pid)])]
  expect(pids.filter(isAlive)).toEqual(pids)
  const folder = dirname(job.output().match(/socket (.*)/)?.[1] ?? "")
  const expectClean = () => {
    expect(pids.filter(isAlive)).toEqual([])
    expect(existsSync(folder)).toBe(false)
    expect(isAlive(bystander.pid)).toBe(true)
  }
  return { ...job, cwd, pids, reported, expectClean }
}

describe.skipIf(lacks("python"))("no process outlives its job", () => {
  it.each([
    ["success", 0],
    ["crash", 1]
  ])("after %s", async (ending, status) => {
    const job = await startTree([], ending)
    writeFileSync(join(job.cwd, "order"), "")
    expect((await job.finished).code).toBe(status)
    job.expectClean()
  })

  it("after Ctrl-C, which reaches the ranks; a second one skips the grace", async () => {
    const job = await startTree([], "stubborn")
    job.child.kill("SIGINT")
    await job.waitFor(/got 2[\s\S]*got 2/)
    const again = setInterval(() => job.child.kill("SIGINT"), 5)
    await job.finished.finally(() => clearInterval(again))
    expect(job.output()).not.toContain("got 15")
    job.expectClean()
  })

  it("after a grace period that the ranks ignore", async () => {
    const job = await startTree(["--shutdown-timeout", "0.2"], "stubborn")
    job.child.kill("SIGTERM")
    expect((await job.finished).code).toBe(143)
    job.expectClean()
  })

  it("after SIGKILL of the launcher, even if its reaper was killed before", async () => {
    const job = await startTree([], "stubborn")
    const helpers = job.pids.filter((pid) => !job.reported.includes(pid))
    const reaper = () => descendantsNamed(job.pid, "regroup-reaper")[0]
    const first = await until("the reaper", reaper)
    expect(helpers).toContain(first)
    process.kill(first, "SIGKILL")
    const second = await until("a new reaper", () => reaper() !== first && reaper())
    await until("its traps", () => /SigIgn:.*[1-9a-f]/.test(readFileSync(`/proc/${second}/status`, "utf8")))
    job.child.kill("SIGKILL")
    await until("the reaper to finish", () => !isAlive(second) && !job.pids.some(isAlive))
    job.expectClean()
  })
})

describe.skipIf(lacks("python"))("signals that end nothing", () => {
  it("reach each rank once, and SIGHUP is ignored off a terminal", async () => {
    const main = `
import os, signal, time
for name in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
    signal.signal(name, lambda number, _: os.write(1, f"{os.environ['RANK']} {signal.Signals(number).name}\\n".encode()))
print("ready")
while not os.path.exists("order"): time.sleep(0.02)`
    const cwd = workspace({ "main.py": main })
    const job = regroup(["--nproc-per-node", "2", "main.py"], { cwd })
    await job.waitFor(/ready\nready/)
    for (const signal of ["SIGHUP", "SIGUSR1", "SIGUSR2"] as const) job.child.kill(signal)
    await job.waitFor(/(SIGUSR[\s\S]*){4}/)
    writeFileSync(join(cwd, "order"), "")
    const { code, stdout } = await job.finished
    expect(code).toBe(0)
    expect(stdout.match(/\d SIG.*/g)?.sort()).toEqual(["0 SIGUSR1", "0 SIGUSR2", "1 SIGUSR1", "1 SIGUSR2"])
  })
})
