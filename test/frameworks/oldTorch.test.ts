import { join } from "node:path"
import { describe, expect, it } from "vitest"
import { badBatch, inWorker, script } from "../causes/faults.js"
import { play, raised } from "../causes/support.js"
import { blamesWithoutRecorder, staysHealthy } from "../hangs/scenarios.js"
import { root } from "../support/job.js"
import { lacks } from "../support/tools.js"
import { playHabits } from "../torch-store/habits.js"

const python = join(root, ".tools/old-torch/bin/python")

describe.skipIf(lacks("old-torch"))("on Python 3.9 and torch 2.1", () => {
  it("a hang's rank is named with no flight recorder, and there is no false alarm", { timeout: 400_000 }, async () => {
    await Promise.all([blamesWithoutRecorder(python), staysHealthy(python)])
  })

  // Python 3.9 cannot say what another thread is handling, but the rank itself can.
  it("the user's own error and line are named", async () => {
    const job = await play({
      python,
      script,
      flags: "--nproc-per-node=2 --warm=on",
      faults: { raise_in_worker: [raised, [1], inWorker], smaller_in_handler: [raised, [1], badBatch] },
      last: "healthy"
    })
    expect(job.warnings("healthy")).toEqual([])
  })

  it("scripts use the launcher's store or their own", () => playHabits(python, [3]))
})
