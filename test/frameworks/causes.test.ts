import { join } from "node:path"
import { expect, it } from "vitest"
import { late, play, raised } from "../causes/support.js"
import { root } from "../support/job.js"
import { frameworksPython, lacks } from "../support/tools.js"

const inWorker = /KeyError: 'no such label' \(at causes\.py:\d+, bad_sample, in DataLoader worker process 0\)$/
const inReadShard = /it is in causes\.py:\d+, read_shard/

it.skipIf(lacks("frameworks"))(
  "names the user's own error and line under frameworks",
  { timeout: 600_000 },
  async () => {
    const job = await play({
      python: frameworksPython,
      script: join(root, "test/frameworks/causes.py"),
      flags: "--nproc-per-node=2 --warm=on --collective-timeout=6 --hang-warn=2 --shutdown-timeout=1",
      faults: {
        stateful_raises: [raised, [1], inWorker],
        stateful_hangs: [late, [1], inReadShard],
        held_lock: [late, [1], /it is in causes\.py:\d+, held_lock/],
        lightning_hangs: [late, [1], inReadShard],
        trainer_saves_on_error: [raised, [1], inWorker]
      }
    })
    expect(job.outcome("held_lock").notes).toEqual([
      expect.stringMatching(/^The lock file .*cache\.lock held up rank 1/)
    ])
    expect(job.stack("lightning_hangs", 1)).toContain("in read_shard")
    expect(job.verdict).toMatch(/in trainer\n.*in bad_sample\n/s)
  }
)
