import { describe, expect, it } from "@effect/vitest"
import { Effect, Option } from "effect"
import { runScript } from "../cli/support.js"
import { readEvents } from "../support/job.js"
import { lacks } from "../support/tools.js"
import { runJob, type Services } from "./support.js"

/** 40 steps with a save every 10. A save is numbered in units of `stepsEach`. It gives the step that it resumed from. */
const train =
  (isBad: (step: number, attempt: number) => boolean, name = "loss", every = 1, stepsEach = 1) =>
  ({ checkpoints, group, monitor }: Services) =>
    Effect.gen(function* () {
      const from = stepsEach * (Option.getOrUndefined(yield* checkpoints.latest)?.step ?? 0)
      for (let step = from + 1; step <= 40; step++) {
        yield* Effect.sleep(1000)
        const metrics = { [name]: isBad(step, group.attempt) ? Number.NaN : 1, unmeasured: Number.NaN }
        if (step % every === 0) yield* monitor.report(metrics, { step })
        yield* group.barrier
        if (step % 10 === 0)
          yield* checkpoints.save({ step: step / stepsEach }, (folder) => folder.write(`${group.rank}`, "weights"))
      }
      return from
    })

it.effect("by default a loss that is not finite is warned of once, and the job goes on", () =>
  Effect.gen(function* () {
    const { events, result, warnings } = yield* runJob(train((step) => step >= 25))
    expect(result).toMatchObject({ right: [0, 0] })
    expect(warnings("loss")).toEqual([expect.stringMatching(/loss of rank \d is NaN at step 25.*--on-nan/)])
    expect(events("LossDiverged")).toMatchObject([{ summary: expect.stringMatching(/NaN since step 25/) }])
  })
)

it.effect("skipped steps, and metrics that are no loss, are no divergence", () =>
  Effect.gen(function* () {
    for (const worker of [train((step) => step % 5 < 2 && step < 35), train(() => true, "grad_norm")]) {
      const { events, result } = yield* runJob(worker, { onNan: "fail" })
      expect([result._tag, events("LossDiverged")]).toEqual(["Right", []])
    }
  })
)

it.effect("a loss that comes back is no longer held against the run", () =>
  Effect.gen(function* () {
    const { events } = yield* runJob(train((step) => step > 10 && step < 20))
    expect([events("LossDiverged").length, events("LossRecovered").length]).toEqual([1, 1])
  })
)

it.effect.each([25, 39])("onNan: fail ends a job that diverges at step %i, with no restart", (first) =>
  Effect.gen(function* () {
    const worker = train((step) => step >= first, "train/loss")
    const { notes, result } = yield* runJob(worker, { onNan: "fail", restart: 3 })
    expect(result).toMatchObject({ left: { _tag: "WorkerHealthCheckFailedError", check: "finite loss" } })
    expect(notes).toEqual([expect.stringContaining("--on-nan")])
  })
)

it.effect("a rollback passes over what was saved once the loss had gone", () =>
  Effect.gen(function* () {
    const worker = train((step, attempt) => attempt === 0 && step >= 29)
    const { events, result } = yield* runJob(worker, { onNan: "rollback", restart: 1 })
    expect(result).toMatchObject({ right: [20, 20] })
    expect(events("CheckpointSetAside")).toMatchObject([{ step: 30, diverged: true }])
  })
)

it.effect("a rollback trusts nothing that was saved after the last finite report", () =>
  Effect.gen(function* () {
    const worker = train((step, attempt) => attempt === 0 && step >= 17, "loss", 12)
    expect((yield* runJob(worker, { onNan: "rollback", restart: 1 })).result).toMatchObject({ right: [10, 10] })
  })
)

it.effect("a rollback passes over checkpoints that are numbered by epoch", () =>
  Effect.gen(function* () {
    const worker = train((step, attempt) => attempt === 0 && step >= 29, "loss", 1, 10)
    expect((yield* runJob(worker, { onNan: "rollback", restart: 1 })).result).toMatchObject({ right: [20, 20] })
  })
)

it.effect("retention leaves a checkpoint to roll back to, though the saves have no metrics and reports are rare", () =>
  Effect.gen(function* () {
    const worker = train((step, attempt) => attempt === 0 && step >= 20, "loss", 13)
    const { result } = yield* runJob(worker, { onNan: "rollback", restart: 1, checkpoints: { keep: 1 } })
    expect(result).toMatchObject({ right: [10, 10] })
  })
)

it.effect("a second rollback goes further back, and there is no third", () =>
  Effect.gen(function* () {
    const worker = train((step) => step >= 35)
    const { events, notes } = yield* runJob(worker, { onNan: "rollback", restart: -1 })
    expect(events("CheckpointResumed").map(({ step }) => step)).toEqual([30, 20])
    expect(notes.at(-1)).toMatch(/after 2 rollbacks, so the job gives up/)
  })
)

describe.skipIf(lacks("python"))("with snapshots", () => {
  const script = `
import glob, os, time, regroup

class Weight:
    value = 0.0
    def state_dict(self): return {"value": self.value}
    def load_state_dict(self, state): self.value = state["value"]

weight, sound = Weight(), 0
for step in regroup.steps(1_000_000, {"weight": weight}):
    is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    sound += bool(glob.glob("run/checkpoints/*-step-*"))
    weight.value += float("nan") if is_first and sound == 10 else 1
    regroup.report({"loss": weight.value})
    regroup.barrier()
    if not is_first and sound == 20: break
    time.sleep(0.005)
print("sound", weight.value == step + 1)
`
  it("a rollback resumes from a sound one on disk, not from memory", async () => {
    const flags = "--nproc-per-node 2 --max-restarts 1 --on-nan rollback --persist-every 100ms"
    const { code, result, runDir, stderr, stdout } = await runScript(script, flags)
    expect([code, stdout], stderr).toEqual([0, "sound True\nsound True\n"])
    expect(result.attempts[0].failure.category).toBe("numerical")
    expect(readEvents(runDir).filter(({ _tag }) => _tag === "LossDiverged")).toHaveLength(1)
  })
})
