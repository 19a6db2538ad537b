import { join } from "node:path"
import { expect, it } from "vitest"
import { runScript } from "../cli/support.js"
import { root } from "../support/job.js"
import { frameworksPython, lacks } from "../support/tools.js"

const env = { PYTHON_EXEC: frameworksPython, HF_HUB_OFFLINE: "1", PYTHONPATH: join(root, "examples") }

/** The example, whose weights are spoilt in its first attempt, some steps after a snapshot has reached the disk. */
const script = `
import glob, os, sys, time, torch, hf_trainer

def spoil(self, args, state, control, model, **_):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        time.sleep(0.02)
        self.sound = getattr(self, "sound", 0) + bool(glob.glob("run/checkpoints/*-step-*"))
        if self.sound == 25: next(model.parameters()).data.fill_(float("nan"))
    elif state.global_step >= self.__dict__.setdefault("end", state.global_step + 40):
        print("finite", all(bool(each.isfinite().all()) for each in model.parameters()))
        control.should_training_stop = True

hf_trainer.Faults.on_step_end = spoil
sys.argv += ["--steps=100000", "--save-every=7"]
hf_trainer.main()
`

it.skipIf(lacks("frameworks"))("Trainer, which logs a loss of 0 in place of NaN, is rolled back", async () => {
  const flags = "--max-restarts 1 --auto-resume --on-nan rollback --persist-every 100ms"
  const { code, result, stderr, stdout } = await runScript(script, flags, { env })
  expect(result.attempts[0].failure, stderr).toMatchObject({ category: "numerical" })
  expect([code, stdout.match(/finite \w+/)?.[0]], stderr).toEqual([0, "finite True"])
})
