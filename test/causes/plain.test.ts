import { readFileSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { runScript, startScript } from "../cli/support.js"
import { readEvents, regroup, root, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"
import { late, play, raised } from "./support.js"

const script = join(root, "test/causes/plain.py")
const badBatch = /failed with IndexError: no such token \(at plain\.py:\d+, bad_batch, caught by the script\)$/
const from = (origin: string) => new RegExp(`IndexError: no such token \\(at plain\\.py:\\d+, bad_batch${origin}\\)$`)
const silent = "WorkerHealthCheckTimeoutError"
const inReadShard = /\(in plain\.py:\d+, read_shard\)/

describe.skipIf(lacks("python"))("the cause", () => {
  it("is the innermost real error, or the one that was being handled, and no other", async () => {
    const job = await play({
      python,
      script,
      flags: "--warm=off",
      faults: {
        sys_exit: [raised, [0], badBatch],
        os_exit: [raised, [0], badBatch],
        builtin_exit: [raised, [0], badBatch],
        exit_in_finally: [raised, [0], badBatch],
        raise_system_exit: [raised, [0], badBatch],
        exit_after_a_caught_exit: ["WorkerExitedError", [0], /exited with code 3$/],
        exit_after_handler: ["WorkerExitedError", [0], /exited with code 3$/],
        bad_flag: ["WorkerExitedError", [0], /exited with code 2$/],
        task_groups: [raised, [0], from(", in an exception group")],
        raise_in_executor: [raised, [0], from("")],
        raise_in_pool: [raised, [0], from("")],
        empty_queue: [raised, [0], from(", in thread Prefetcher")],
        command: [raised, [0], from(", in a child process")],
        own_error: [raised, [0], /ValueError: the rate is negative$/],
        own_chain: [raised, [0], /ValueError: the step failed$/],
        raise_deep: [raised, [0], /KeyError: .* \(at plain\.py:\d+, collate\)$/]
      }
    })
    expect(job.outcome("sys_exit").error.exitCode).toBe(3)
    expect(job.outcome("own_error").notes).toEqual([expect.stringMatching(/^Earlier, .*IndexError.*thread Prefetcher/)])
    expect(job.outcome("raise_deep").error.traceback.length).toBeLessThan(65_536)
    expect(job.verdict).toMatch(/plain\.py", line \d+, in collate\n +call\(dict/)
  })

  it("of a hang is in the thread or child that the rank waits for", async () => {
    const hangs = (names: ReadonlyArray<string>, place: RegExp) =>
      play({
        python,
        script,
        flags: "--warm=off --progress-timeout=2",
        faults: Object.fromEntries(names.map((name) => [name, [silent, [0], place] as const]))
      })
    const [threads, , deep] = await Promise.all([
      hangs(["hang_in_future", "hang_beside_a_monitor"], inReadShard),
      hangs(["hang_in_executor", "hang_in_pool"], inReadShard),
      hangs(["hang_deep"], /\(in plain\.py:\d+, collate\)/),
      hangs(["hang_in_join", "hang_on_a_lock"], inReadShard),
      hangs(["hang_polling"], inReadShard)
    ])
    expect(threads.verdict).toMatch(/Thread Prefetcher:\n.*in read_shard\n/s)
    expect(threads.verdict).not.toContain("Monitor")
    expect(deep.verdict).toContain("in collate")
  })

  it("is the exception of a rank that enters one of Regroup's own collectives from its handler", async () => {
    const faults = { barrier_in_handler: [raised, [1], badBatch] } as const
    await play({ python, script, flags: "--warm=off --nproc-per-node=2", faults })
  })

  it("is read from the output of a rank that has no probe", async () => {
    const cwd = workspace({ "job.py": readFileSync(script, "utf8").replace("import regroup\n", "") })
    const verdictOn = async (fault: string) =>
      (await regroup(["--no-python", python, "-I", "job.py", fault], { cwd }).finished).stderr.split("job failed")[1]
    expect(await verdictOn("task_groups")).toMatch(/failed with IndexError: no such token \(at job\.py:\d+, bad_batch/)
    expect(await verdictOn("shallow")).toMatch(/failed with KeyError: .* \(at job\.py:\d+, collate\)/)
  })

  it("is the late rank, where NCCL gives up on it", async () => {
    const standin = `import sys; sys.path.append(${JSON.stringify(join(root, "test/hangs"))})
import faulthandler, os, resource, threading, time, standin
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
standin.install(_world=standin.world)
standin.record("all_reduce", done=True)
def next_batch(): time.sleep(600)
if standin.rank == 0: next_batch()
standin.record("all_reduce", done=False)
for _ in range(8): threading.Thread(target=threading.Event().wait, daemon=True).start()
__import__("select").select([], [], [], 1.5)
if attempt == 0:
    raise RuntimeError("[1] is setting up NCCL communicator and retreiving ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout")
faulthandler.enable()
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
print("what(): Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, Timeout(ms)=1500)", file=sys.stderr)
for number in range(30): print(f"frame #{number}: <unknown function>", file=sys.stderr)
os.abort()`
    const { result } = await runScript(standin, "--nproc-per-node 2 --max-restarts 1 --warm off --restart-backoff off")
    const failure = { _tag: late, ranks: [0], message: expect.stringMatching(/it is in job\.py:6, next_batch/) }
    expect(result.attempts).toMatchObject([{ failure }, { failure }])
  })
})

describe.skipIf(lacks("python"))("a warning", () => {
  it("names a thread that holds a finished rank, and the job goes on", async () => {
    const job = startScript(
      `import os, threading, time
def monitor():
    while not os.path.exists("stop"): time.sleep(0.05)
if os.environ["RANK"] == "1": threading.Thread(target=monitor).start()`,
      "--nproc-per-node 2 --hang-warn 1"
    )
    await job.waitFor(/warning: rank 1 has finished the script, .* in job\.py:3, monitor\n.*line 3, in monitor/s)
    writeFileSync(join(job.cwd, "stop"), "")
    expect((await job.finished).code).toBe(0)
    expect(readEvents(job.runDir).filter(({ topic }) => topic === "hang")).toHaveLength(1)
  })
})

it.skipIf(lacks("python"))("the hooks on exits leave them as they were", async () => {
  const { code, stdout } = await runScript(
    `import os, pickle, sys
class Tool: leave = sys.exit
print(pickle.loads(pickle.dumps([sys.exit, os._exit])) == [sys.exit, os._exit])
try: Tool().leave(5)
except SystemExit as leaving:
    leaving.code -= 5
    print(leaving.code, SystemExit().code)
    raise`,
    ""
  )
  expect([code, stdout]).toEqual([0, "True\n0 None\n"])
})
