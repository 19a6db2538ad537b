import { cpSync, mkdirSync, readdirSync, readFileSync, statSync, utimesSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { expect, it } from "vitest"
import { describeCommand } from "../../src/programs/job/about.js"
import type { JobEvent } from "../../src/services/Journal.js"
import { words } from "../cli/support.js"
import { ended, failed, started, stopped, succeeded } from "../journal/support.js"
import { regroup, root, workspace } from "../support/job.js"
import { storedRun } from "./support.js"

const job: JobEvent = { _tag: "JobStarted", runId: "r" }

it("lists new, old and damaged runs with their outcomes, and stores no secret of a command line", async () => {
  const cwd = workspace()
  const folder = join(cwd, ".regroup")
  const args = ["--no-python", "false", "--lr", "3e-4", "--api-key", "hunter2", "https://me:hunter2@example.org"]
  const env = { SLURM_ARRAY_JOB_ID: "47", SLURM_ARRAY_TASK_ID: "3" }
  await regroup(["--run-dir", ".regroup/new", "--on-event", ": hunter2", ...args], { cwd, env }).finished
  const stored = readdirSync(folder, { recursive: true, encoding: "utf8" }).map((name) => join(folder, name))
  expect(stored.flatMap((file) => (statSync(file).isFile() ? readFileSync(file, "utf8") : [])).join()).not.toContain(
    "hunter2"
  )

  const ends = (status: "succeeded" | "interrupted"): Array<JobEvent> => [ended(0), { _tag: "JobEnded", status }]
  const nan: JobEvent = { _tag: "LossDiverged", attempt: 0, rank: 0, summary: "the loss has been NaN" }
  storedRun([job, started(0), nan, succeeded(0), ...ends("succeeded")], join(folder, "nan"))
  storedRun([job, started(0), stopped(0, "rank 1 is late"), ...ends("interrupted")], join(folder, "late"))
  storedRun([{ ...job, command: "a\x1b[2J\nb" }, started(0), failed(0)], join(folder, "killed"))
  cpSync(join(root, "test/fixtures/run-v1/run"), join(folder, "old"), { recursive: true })
  mkdirSync(join(folder, "broken"))
  writeFileSync(join(folder, "broken/result.json"), "{")
  for (const [n, name] of ["broken/result.json", "old/result.json", "killed", "late", "nan"].entries())
    utimesSync(join(folder, name), n + 1, n + 1)

  const [table, json, nanStatus, lateStatus, missing] = await Promise.all(
    ["runs", "runs --json", "status .regroup/nan", "status .regroup/late", "runs nowhere"].map(
      (line) => regroup(words(line), { cwd }).finished
    )
  )
  expect(table?.stdout.split("\n")).toEqual(
    [
      /^RUN +STARTED +RAN +OUTCOME +ATTEMPTS +GOODPUT +JOB +COMMAND$/,
      /^new .* failed \(\S+\) +1 +unknown +47_3 +\S*false --lr 3e-4 --api-key … …$/,
      /^nan .* diverged /,
      /^late .* hung /,
      /^killed .* dead .* a\\x1b\[2J b$/,
      /^old .* succeeded +3 +25% +- +-$/,
      /^broken .* unreadable .*not valid JSON/,
      /^$/
    ].map((line) => expect.stringMatching(line))
  )
  expect(JSON.parse(json?.stdout ?? "")).toMatchObject([
    { path: ".regroup/new", outcome: "failed", exitCode: 1, schedulerId: "47_3", goodput: { ratio: null } },
    { outcome: "diverged", status: "succeeded" },
    { outcome: "hung", status: "interrupted" },
    { outcome: "dead" },
    { command: null, attempts: 3, goodput: { ratio: expect.closeTo(0.25) } },
    { outcome: "unreadable" }
  ])
  expect(nanStatus?.stdout).toMatch(/^diverged: succeeded, exit status 0\n.*\nDiverged: the loss has been NaN\n/s)
  expect(lateStatus?.stdout).toMatch(/^hung: interrupted, exit status 130\n.*\nHung: rank 1 is late\n/s)
  expect(missing).toMatchObject({ code: 2, stderr: "regroup: nowhere: no such folder.\n" })
})

const described = (line: string) => describeCommand({ _tag: "Executable", command: "x" }, words(line)).slice(2)

it.each([
  "--lr 3e-4 --steps=1000 --crash-at 25,55 --bf16 true -v",
  "--model_name_or_path org/model-7b --output-dir /scratch/run1 conf/a.yaml",
  "+trainer.devices=8 model=small --use-auth-token --seed 1"
])("keeps the command line %s", (line) => expect(described(line)).toBe(line))

it.each([
  ["--hf-token hf_abc --wandb_api_key=123 --password -5", "--hf-token … --wandb_api_key=… --password …"],
  ["-p 1234 -phunter2 --pw 1234 hunter2", "-p … … --pw … …"],
  ["--db postgres://me:pw@db/x --header Bearer:abc", "--db … --header …"],
  ["AWS_SECRET=abc URL=https://x/y.json?sig=1 YWJjZA==", "AWS_SECRET=… URL=… …"],
  ["--opts DB.PASSWORD 123456 --id 123456789012", "--opts … … --id …"],
  ["--name hf_abcdefghijklmnopqrstuvwxyz --mode 123e4567-e89b-12d3-a456-426614174000", "--name … --mode …"],
  ['--config {"token":"abc"} a/abcdefghijklmnopqrstuvwxyz.json', "--config … …"]
])("leaves the secrets out of %s", (line, kept) => expect(described(line)).toBe(kept))
