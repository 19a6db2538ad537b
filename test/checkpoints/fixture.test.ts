import { cpSync, readdirSync } from "node:fs"
import { join } from "node:path"
import { expect, it } from "vitest"
import { readResult, regroup, root, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

it.skipIf(lacks("python"))("a version 1 run folder is shown, resumed and added to", async () => {
  const cwd = workspace()
  cpSync(join(root, "test/fixtures/run-v1"), cwd, { recursive: true })
  const command = (...args: Array<string>) => regroup(args, { cwd }).finished

  expect(JSON.parse((await command("status", "--json", "run")).stdout)).toMatchObject({ status: "succeeded" })
  expect(JSON.parse((await command("checkpoints", "--hashes", "--json", "run")).stdout).checkpoints).toMatchObject([
    { step: 4, status: "set-aside" },
    { step: 1, status: "intact", metrics: { loss: 0.1 } },
    { step: 2, status: "intact", metrics: { loss: "NaN" } },
    { step: 3, status: "intact" }
  ])

  const retention = ["--keep-checkpoints=1", "--checkpoint-score=loss", "--checkpoint-order=min"]
  expect(await command("--nproc-per-node=2", "--run-dir=run", ...retention, "train.py", "5")).toMatchObject({
    code: 0,
    stdout: "state of step 3\n".repeat(2)
  })
  expect(readResult(join(cwd, "run")).attempts).toMatchObject([0, 1, 2, 3].map((attempt) => ({ attempt })))
  expect(readdirSync(join(cwd, "run/checkpoints")).sort()).toEqual([
    "000001-step-1",
    "000006-step-5",
    "failures.json",
    "index.jsonl",
    "ranking.json",
    "set-aside"
  ])
})

it.skipIf(lacks("python"))("a version 1 ranking and mark of divergence are obeyed", async () => {
  const cwd = workspace()
  cpSync(join(root, "test/fixtures/run-v1"), cwd, { recursive: true })
  cpSync(join(root, "test/fixtures/marks-v1"), join(cwd, "run/checkpoints"), { recursive: true })

  const job = regroup(["--nproc-per-node=2", "--run-dir=run", "--keep-checkpoints=1", "train.py", "5"], { cwd })
  expect(await job.finished).toMatchObject({ code: 0, stdout: "state of step 1\n".repeat(2) })
  const names = readdirSync(join(cwd, "run/checkpoints"))
  expect(names.filter((name) => name.includes("-step-")).sort()).toEqual(["000001-step-1", "000008-step-5"])
  expect(names).not.toContain("diverged.json")
})
