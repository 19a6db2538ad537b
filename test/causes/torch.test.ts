import { expect, it } from "vitest"
import { lacks, python } from "../support/tools.js"
import { badBatch, inWorker, script } from "./faults.js"
import { late, play, raised } from "./support.js"

const flags = "--nproc-per-node=2 --warm=on"
const inReadShard = /it is in faults\.py:\d+, read_shard/

const withoutFlags = async () => {
  const job = await play({
    python,
    script,
    flags,
    faults: {
      raise_in_worker: [raised, [1], inWorker],
      kill_worker: [raised, [1], /DataLoader worker \(pid.* (is killed by signal: Killed\.|exited unexpectedly)$/],
      segfault_in_worker: [raised, [1], /Segmentation fault \(at faults\.py:\d+, read_null, in a child process\)/],
      full_disk: [raised, [1], /OSError: \[Errno 28\] No space left on device \(at faults\.py:\d+, write_data/],
      full_disk_in_a_subgroup: [raised, [1], /No space left on device .* in rank 1's part of a checkpoint/],
      missing_key: [raised, [1], /Missing key .* \(at faults\.py:\d+, missing_key, in rank 1's part/],
      after_compiling: [raised, [1], /IndexError: no such token$/],
      barrier_in_handler: [raised, [1], badBatch],
      smaller_in_handler: [raised, [1], badBatch],
      larger_in_handler: [raised, [1], badBatch],
      functional_in_handler: [raised, [1], badBatch],
      exit_in_handler: [raised, [1], badBatch]
    },
    last: "swallowed"
  })
  expect(job.outcome("full_disk").casualties).toEqual([0])
  expect(job.outcome("barrier_in_handler")).toMatchObject({
    casualties: [0],
    error: { traceback: expect.stringContaining("in bad_batch") },
    notes: expect.arrayContaining([expect.stringMatching(/^Rank 1 was handling.*rank 1 called barrier/)])
  })
  expect(job.warnings("swallowed")).toMatchObject([
    { ranks: [1], message: expect.stringMatching(/rank 1 left after IndexError: no such token \(at faults.*bad_batch/) }
  ])
}

const atDeadlines = async () => {
  const job = await play({
    python,
    script,
    flags: `${flags} --collective-timeout=2.5 --hang-warn=1`,
    faults: {
      hang_in_worker: [late, [1], inReadShard],
      gil_in_worker: [late, [1], /it is in faults\.py:\d+, hold_gil/],
      hang_in_thread: [late, [1], inReadShard],
      raise_in_thread: [
        raised,
        [1],
        /IndexError: no such token \(at faults\.py:\d+, bad_batch, in thread Prefetcher\)/
      ],
      hang_in_handler: [raised, [1], badBatch],
      hang_inside_a_fallback: [late, [1], inReadShard],
      hang_at_a_new_epoch: [late, [1], inReadShard],
      hang_after_a_harmless_death: [late, [1], /it is in faults\.py:\d+, train/]
    }
  })
  expect(job.stack("hang_in_worker", 1)).toMatch(/in _try_get_data\n.*\nLoader worker:\n.*in read_shard\n/s)
  expect(job.stack("hang_in_worker", 1).match(/Loader worker/g)).toHaveLength(1)
  expect(job.verdict).toMatch(/Earlier, rank 1 had IndexError: no such token \(.* in thread Metrics\)/)
}

const onAStaleLock = async () => {
  const job = await play({
    python,
    script,
    flags: `${flags} --progress-timeout=4 --hang-warn=1.5`,
    faults: { stale_lock: ["WorkerHealthCheckTimeoutError", [0, 1], /in faults\.py:\d+, stale_lock/] }
  })
  expect(job.warnings("stale_lock")).toContainEqual(
    expect.objectContaining({ message: expect.stringMatching(/waited .* for the lock file build\.lock/) })
  )
  expect(job.verdict).toContain("The lock file build.lock held up ranks 0-1")
}

// These jobs spend their time asleep, so they run side by side.
it.skipIf(lacks("torch"))("names the user's own error and line in real PyTorch", { timeout: 400_000 }, async () => {
  await Promise.all([withoutFlags().then(onAStaleLock), atDeadlines()])
})
