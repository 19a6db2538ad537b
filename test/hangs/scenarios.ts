import { readFileSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { setTimeout as sleep } from "node:timers/promises"
import { expect } from "vitest"
import { isAlive, readEvents, readResult, regroup, root, workspace } from "../support/job.js"
import { backend } from "../support/tools.js"

/** The scripts import testdevice.py from there. */
const PYTHONPATH = join(root, "test/support")

/** Scenarios that rest on how gloo fails, as that a rank learns at once when its peer's sockets close. */
const onGloo = (faults: Record<string, Expected>) => (backend === "gloo" ? faults : {})

type Expected = readonly [tag: string, ranks: ReadonlyArray<number>, message: RegExp]

/** One job plays all the faults, one in each attempt: warm starts make an attempt nearly free. The last is healthy. */
const play = async (interpreter: string, flags: ReadonlyArray<string>, faults: Record<string, Expected>) => {
  const cwd = workspace()
  const names = Object.keys(faults)
  const restarts = [`--max-restarts=${names.length}`, "--restart-backoff=off", "--warm=on"]
  const args = ["--nproc-per-node=3", "--run-dir=run", ...restarts, ...flags, join(root, "test/hangs/faults.py")]
  const job = regroup([...args, ...names, flags.length === 0 ? "uneven" : "none"], {
    cwd,
    env: { PYTHON_EXEC: interpreter, PYTHONPATH }
  })
  const { code, stderr } = await job.finished
  const run = join(cwd, "run")
  const { attempts } = readResult(run)
  for (const [index, [name, [_tag, ranks, message]]] of Object.entries(faults).entries()) {
    expect.soft(attempts[index]?.failure, name).toMatchObject({ _tag, ranks, message: expect.stringMatching(message) })
  }
  expect(code, stderr.slice(-3000)).toBe(0)
  const events = readEvents(run)
  expect(events.filter(({ topic }) => topic === "probe")).toEqual([])
  const of = (name: string) => events.filter(({ attempt }) => attempt === names.indexOf(name))
  return {
    failure: (name: string) => attempts[names.indexOf(name)].failure,
    stacks: (name: string) => of(name).find(({ _tag }) => _tag === "AttemptDecided").verdict.outcome.stacks,
    warnings: (name: string) => of(name).filter(({ topic }) => topic === "hang"),
    stack: (name: string, rank: number) =>
      readFileSync(join(run, `attempt_${names.indexOf(name)}/${rank}/stack.txt`), "utf8"),
    teardownMillis: (name: string) => {
      const at = (tag: string) => of(name).find(({ _tag }) => _tag === tag).at
      return at("AttemptEnded") - at("AttemptDecided")
    }
  }
}

const late = "CollectiveTimeoutError"
const unstarted = "WorkerGroupStartupTimeoutError"
const inLoader = /it is in faults\.py:\d+, next_batch/
const deadlines = ["--collective-timeout=3", "--hang-warn=1", "--init-timeout=4", "--shutdown-timeout=120"]

/** Patterns that only look like hangs, with two suspensions: of the ranks alone, and of the supervisor too. */
export const staysHealthy = async (interpreter: string) => {
  const cwd = workspace()
  const limit = 3
  const flags = ["--nproc-per-node=4", "--run-dir=run", "--warm=on", `--collective-timeout=${limit}`]
  const job = regroup([...flags, join(root, "test/hangs/healthy.py"), `${limit}`], {
    cwd,
    env: { PYTHON_EXEC: interpreter, PYTHONPATH }
  })
  for (const turn of [0, 1]) {
    await job.waitFor(new RegExp(`suspend ${turn}|the job failed`))
    expect(job.output()).not.toContain("the job failed")
    const ranks = readEvents(join(cwd, "run")).flatMap((event) => (event._tag === "RankStarted" ? [event.pid] : []))
    const pids = (turn === 0 ? ranks : [job.pid, ...ranks]).filter(isAlive)
    for (const pid of pids) process.kill(pid, "SIGSTOP")
    await sleep(1500 * limit)
    writeFileSync(join(cwd, `resumed${turn}`), "")
    for (const pid of pids.toReversed()) process.kill(pid, "SIGCONT")
  }
  const { code, stderr, stdout } = await job.finished
  expect(code, stderr).toBe(0)
  expect(stdout).toContain("worked on alone")
}

export const blamesAtDeadlines = async (python: string) => {
  const job = await play(python, deadlines, {
    sleep: [late, [2], /^rank 2 has not reached all_reduce #6, which ranks 0-1 entered [\d.]+ s ago; it is in fau/],
    lock: [late, [0], /faults\.py:\d+, on_rank/],
    ddp: [late, [1], /not reached all_reduce #\d+, .*next_batch/],
    after_sends: [late, [2], /^rank 2 has not reached all_reduce #6/],
    handle: [late, [1], inLoader],
    threaded: [late, [2], inLoader],
    stopped: [late, [1], /it is stopped by a signal, in faults\.py:\d+/],
    gil: [late, [2], /holds the GIL, in faults\.py:\d+, hold_gil/],
    no_init: [unstarted, [1], /rank 1 has not reached init_process_group.*next_batch.*--init-timeout/],
    no_store: [unstarted, [0], inLoader],
    chain: [late, [2], /next_batch; rank 0 waits for rank 1 in all_reduce #1 in the group of ranks 0-1/],
    cycle: [late, [0, 1, 2], /deadlock/],
    pipeline: [late, [0], /rank 2 waits for rank 1 in recv/],
    ...onGloo({
      all_inside: [
        "BroadcastCollectiveTimeoutError",
        [],
        /^ranks 0-2 have been inside broadcast #6 .* no rank is missing/
      ]
    })
  })
  expect(job.failure("sleep")).toMatchObject({ missingRanks: [2], waitingRanks: [0, 1], operation: "all_reduce #6" })
  expect(job.warnings("sleep")[0]).toMatchObject({
    ranks: [2],
    message: expect.stringMatching(inLoader),
    stacks: [
      { ranks: [2], stack: expect.stringMatching(/in next_batch$/) },
      { ranks: [0, 1], stack: expect.stringMatching(/in (all_reduce|synchronize)$/) }
    ]
  })
  expect(job.warnings("no_init")[0]).toMatchObject({ ranks: [1], message: expect.stringMatching(inLoader) })
  for (const rank of [0, 1, 2]) expect(job.stack("gil", rank)).toContain(rank === 2 ? "in hold_gil" : "in on_rank")
  // Far below the grace period, which a rank that stayed stopped would use up.
  expect(job.teardownMillis("stopped")).toBeLessThan(60_000)
}

/** A proof needs no flag, and nor does naming the peer of a casualty. */
export const blamesWithoutFlags = async (python: string) => {
  const exited = "WorkerExitedError"
  const job = await play(python, [], {
    torch_timeout: [late, [1], /next_batch\. The limit is 3 s: see the timeout of torch's/],
    exit_early: [exited, [1], /exited with code 0 while other ranks still needed it/],
    exit_unnoticed: [exited, [2], /exited with code 0 .*all_reduce #6/],
    mismatch: ["CollectiveMismatchError", [1], /#6: rank 1 called broadcast, while ranks 0, 2 called all_reduce/],
    skips_backward: ["CollectiveMismatchError", [2], /rank 2 called barrier, while ranks 0-1 called all_reduce/],
    thread_mismatch: ["CollectiveMismatchError", [1], /rank 1 called broadcast, while ranks 0, 2 called barrier/],
    segfault: [exited, [1], /SIGSEGV/],
    ...onGloo({
      brief_torch_timeout: [late, [2], /next_batch\. The limit is 500 ms/],
      torch_init_timeout: [unstarted, [2], inLoader],
      exit_slowly: [exited, [1], /exited with code 0 while other ranks still needed it/],
      exit_before_init: [exited, [2], /exited with code 0 .*init_process_group/],
      exit_before_new_group: [exited, [2], /exited with code 0 .*in new_group/],
      other_size: [exited, [expect.any(Number)], /tensors of different sizes/],
      lingers_in_finally: ["UserExceptionWithTraceback", [1], /ValueError: .*a bad batch/],
      lingers_then_raises: ["UserExceptionWithTraceback", [2], /ValueError: a late word/],
      lingers: [exited, [1], /left the group while other ranks still needed it/],
      peers_exit_at_once: [exited, [1], /exited with code 3/],
      peers_exit_from_wait: [exited, [2], /exited with code 3/],
      peers_raise_their_own: [exited, [1], /exited with code 3/]
    })
  })
  expect(job.stack("torch_timeout", 1)).toContain("in next_batch")
  expect(job.stacks("thread_mismatch")[0]).toEqual({
    ranks: [1],
    stack: expect.stringMatching(/^Thread Saver:[\s\S]*in save/)
  })
  if (backend === "gloo") expect(job.stack("lingers", 1)).toContain("in next_batch")
  expect(job.failure("segfault").lastStack).toMatch(
    /^Fatal Python error: Segm.*\n\nCurrent thread.*\n.*\n.* in read_null/
  )
  expect(job.failure("segfault").lastStack).not.toContain("regroup/_probe")
}

export const blamesWithoutRecorder = (python: string) =>
  play(python, deadlines, {
    sleep: [late, [2], /^rank 2 has not reached all_reduce #6, .*next_batch/],
    ddp: [late, [1], inLoader],
    handle: [late, [1], inLoader],
    debug_detail: [late, [2], /^rank 2 has not reached all_reduce, .*next_batch/],
    stopped: [late, [1], /stopped by a signal/],
    gil: [late, [2], /hold_gil/],
    no_init: [unstarted, [1], inLoader],
    chain: [late, [2], inLoader],
    brief_torch_timeout: [late, [2], inLoader],
    exit_early: ["WorkerExitedError", [1], /exited with code 0/],
    mismatch: ["CollectiveMismatchError", [1], /rank 1 called broadcast/]
  })

/** Hangs with the flight recorder turned off, and deadlocks with Regroup's own operations. */
export const blamesWithRecorderOff = (python: string) =>
  play(python, deadlines, {
    ddp_with_own_size: [late, [1], /^rank 1 has not reached collective #\d+, .*next_batch/],
    ...onGloo({ ddp_after_sends: [late, [2], /next_batch/] }),
    one_in_torch: [
      late,
      [1],
      /^rank 1 has not reached Regroup's barrier #1, .*deadlock: .*rank 1 waits for ranks 0, 2 in all_reduce #6/
    ],
    one_saves: [late, [0], /deadlock: .*rank 0 waits for ranks 1-2 in the checkpoint of step 5.*pass ranks=\[0\]/]
  })
