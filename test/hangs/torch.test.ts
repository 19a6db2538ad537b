import { join } from "node:path"
import { it } from "vitest"
import { root } from "../support/job.js"
import { device, lacks, python } from "../support/tools.js"
import {
  blamesAtDeadlines,
  blamesWithoutFlags,
  blamesWithoutRecorder,
  blamesWithRecorderOff,
  staysHealthy
} from "./scenarios.js"

/** Python 3.9 and torch 2.1, which has no flight recorder, in a build for the CPU. */
const oldPython = join(root, ".tools/old-torch/bin/python")

// These jobs spend their time asleep, so they all run side by side.
it.skipIf(lacks("torch"))(
  "names the rank at fault in each hang and raises no false alarm, in real PyTorch, new and old",
  { timeout: 400_000 },
  async () => {
    const hasOld = device === "cpu" && !lacks("old-torch")
    const old = hasOld ? [blamesWithoutRecorder, staysHealthy].map((scenario) => scenario(oldPython)) : []
    const scenarios = [blamesAtDeadlines, blamesWithoutFlags, blamesWithRecorderOff, staysHealthy]
    await Promise.all([...scenarios.map((scenario) => scenario(python)), ...old])
  }
)
