import { join } from "node:path"
import { expect, it } from "vitest"
import { blamesAtDeadlines, blamesWithoutFlags, blamesWithRecorderOff, staysHealthy } from "../hangs/scenarios.js"
import { readResult, regroup, root, workspace } from "../support/job.js"
import { frameworksPython, lacks } from "../support/tools.js"

const blamesUnderFrameworks = async (python: string) => {
  const cwd = workspace()
  const frameworks = ["fsdp", "trainer", "lit", "accelerated"]
  const restarts = ["--max-restarts=3", "--restart-backoff=off", "--warm=on", "--shutdown-timeout=0"]
  const flags = ["--nproc-per-node=2", "--run-dir=run", "--collective-timeout=6", ...restarts]
  const env = { PYTHON_EXEC: python, HF_HUB_OFFLINE: "1", GLOO_SOCKET_IFNAME: "lo" }
  const script = join(root, "test/frameworks/hang_faults.py")
  const { stderr } = await regroup([...flags, script, ...frameworks], { cwd, env }).finished
  const message = expect.stringMatching(/^rank 0 has not reached (all_\w+|broadcast) #\d+, .*faults\.py:\d+, evaluate/)
  expect(readResult(join(cwd, "run")).attempts, stderr).toMatchObject(
    frameworks.map(() => ({ failure: { ranks: [0], message } }))
  )
}

// The flight recorder of torch 2.10 is off by default. These jobs spend their time asleep, so they run side by side.
it.skipIf(lacks("frameworks"))(
  "names the rank at fault in each hang on torch 2.10, also under FSDP2, Trainer, Lightning and accelerate",
  { timeout: 600_000 },
  async () => {
    const scenarios = [
      blamesAtDeadlines,
      blamesWithoutFlags,
      blamesWithRecorderOff,
      staysHealthy,
      blamesUnderFrameworks
    ]
    await Promise.all(scenarios.map((scenario) => scenario(frameworksPython)))
  }
)
