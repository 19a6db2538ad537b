import { it } from "vitest"
import { lacks, python } from "../support/tools.js"
import { blamesAtDeadlines, blamesWithoutFlags, blamesWithRecorderOff, staysHealthy } from "./scenarios.js"

// These jobs spend their time asleep, so they all run side by side.
it.skipIf(lacks("torch"))(
  "names the rank at fault in each hang and raises no false alarm, in real PyTorch",
  { timeout: 400_000 },
  async () => {
    const scenarios = [blamesAtDeadlines, blamesWithoutFlags, blamesWithRecorderOff, staysHealthy]
    await Promise.all(scenarios.map((scenario) => scenario(python)))
  }
)
