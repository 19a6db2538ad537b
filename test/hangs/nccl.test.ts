import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { readResult, regroup, root, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

/** Each fault has a job of its own. They spend their time asleep, so they all run side by side. */
const play = async (fault: string, flags: ReadonlyArray<string>) => {
  const cwd = workspace()
  const script = join(root, "test/hangs/nccl_faults.py")
  const { stderr } = await regroup(["--nproc-per-node=3", "--run-dir=run", "--warm=off", ...flags, script, fault], {
    cwd
  }).finished
  expect.soft(stderr, fault).not.toContain("the job runs on")
  return readResult(join(cwd, "run")).attempts[0].failure
}

const blames = (flags: ReadonlyArray<string>, faults: Record<string, readonly [rank: number, message: RegExp]>) =>
  Object.entries(faults).map(async ([fault, [rank, message]]) => {
    expect
      .soft(await play(fault, flags), fault)
      .toMatchObject({ ranks: [rank], message: expect.stringMatching(message) })
  })

const spares = (flags: ReadonlyArray<string>, patterns: ReadonlyArray<string>) =>
  patterns.map(async (pattern) => expect.soft(await play(pattern, flags), pattern).toBeFalsy())

describe.skipIf(lacks("python"))("on a stand-in for NCCL and other backends", () => {
  it("names the rank that is waited for", async () => {
    const late = /^rank 0 has not reached all_reduce #6, which ranks 1-2 entered .*next_batch/
    const unnamed = /^rank 0 has not reached collective #6, which ranks 1-2 entered .*next_batch/
    const unsent = /^rank 0 has not reached the other end of a recv, which rank 1 entered/
    await Promise.all([
      ...blames(["--collective-timeout=4"], {
        two_counters: [0, unsent],
        equal_counters: [0, unsent],
        overtaken: [0, unsent],
        batches: [0, /next_batch; rank 2 waits for rank 1 in recv/],
        blocking_wait: [0, late],
        no_recorder: [0, unnamed],
        not_counted: [0, /^rank 0 has not reached gather, /],
        one_in_regroup: [2, /deadlock: .*rank 2 waits for ranks 0-1 in Regroup's broadcast #2/]
      }),
      ...blames(["--hang-warn=1", "--collective-timeout=8", "--health-check-timeout=5"], {
        stuck_driver: [0, unnamed]
      }),
      ...blames(["--progress-timeout=4"], { late_in_c: [0, /no progress/] })
    ])
  })

  it("ends a job on proof, and on nothing less", async () => {
    await Promise.all([
      ...blames([], {
        mismatch: [1, /#2: rank 1 called barrier, while ranks 0, 2 called reduce_scatter/],
        mismatch_after_a_send: [1, /#6: rank 1 called broadcast/],
        exit_early: [0, /exited with code 0 .*in all_reduce #6/],
        exit_unsent: [0, /exited with code 0 .*in recv/]
      }),
      ...spares(
        [],
        [
          "mixed_backends",
          "custom_backend",
          "level_counters",
          "batch_with_one_peer_done",
          "receive_behind_a_kernel",
          "slow_rank_and_stuck_driver"
        ]
      ),
      ...spares(["--collective-timeout=3"], ["busy_uncounted"])
    ])
  })
})
