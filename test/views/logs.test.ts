import { appendFileSync, writeFileSync } from "node:fs"
import { open } from "node:fs/promises"
import { join } from "node:path"
import { expect, it } from "vitest"
import { withinSize } from "../../src/layers/worker-group/output/withinSize.js"
import { LogFile } from "../../src/programs/views/logFile.js"
import { words } from "../cli/support.js"
import { regroup, workspace } from "../support/job.js"

const worker = `
echo "first $REGROUP_ATTEMPT"
until [ -e go.$REGROUP_ATTEMPT ]; do sleep 0.05; done
printf 'error \\033[2J\\n' >&2
printf "last $REGROUP_ATTEMPT"
touch done.$REGROUP_ATTEMPT.$RANK
until [ -e done.$REGROUP_ATTEMPT.$((1 - RANK)) ]; do sleep 0.05; done
[ $REGROUP_ATTEMPT = 1 ]
`

it("follows a job through a restart to its end, and then shows the chosen ranks and attempts", async () => {
  const cwd = workspace({ "worker.sh": worker })
  const job = regroup(words("--nproc-per-node 2 --max-restarts 1 --no-python sh worker.sh"), { cwd })
  const logs = (flags: string) => regroup(["logs", ...words(flags)], { cwd })
  await job.waitFor(/first 0/)
  await expect.poll(async () => (await logs("--rank 1").finished).stdout, { timeout: 60_000 }).toBe("first 0\n")
  const following = logs("-f --rank 1 --stream stdout")
  for (const [attempt, shown] of [/first 0/, /last 0/].entries()) {
    await following.waitFor(shown)
    writeFileSync(join(cwd, `go.${attempt}`), "")
  }
  const { code, stdout } = await following.finished
  // The files of two attempts reach the disk in either order.
  expect([code, stdout.split("\n").sort()]).toEqual([
    0,
    ["", "[attempt 1] first 1", "[attempt 1] last 1", "first 0", "last 0"]
  ])
  await job.finished

  const asked = ["--tail 1", "--attempt all --rank 0 --stream stdout", "--rank 7", "--attempt x"]
  expect(await Promise.all(asked.map((flags) => logs(flags).finished))).toMatchObject([
    { stdout: [0, 1].map((rank) => `[rank ${rank}] last 1\n[rank ${rank}] error \\x1b[2J\n`).join("") },
    { stdout: [0, 1].map((n) => `[attempt ${n}] first ${n}\n[attempt ${n}] last ${n}\n`).join("") },
    { code: 2, stderr: expect.stringContaining("It has those of attempts 0-1, and the latest has ranks 0-1.") },
    { code: 2, stderr: expect.stringContaining('--attempt must be a list such as 0,4-7, or all, not "x"') }
  ])
})

it("holds back half a line, and goes on after the log was shortened", async () => {
  const path = join(workspace({ log: "a\nb" }), "log")
  const log = new LogFile(path, undefined)
  expect([log.next(false), log.next(false)]).toEqual([["a"], undefined])
  appendFileSync(path, `c\n${"old\n".repeat(200)}`)
  expect(log.next(false)?.[0]).toBe("bc")

  const file = await open(path, "a+")
  await withinSize(1000)(file, Buffer.from(`${"new\n".repeat(200)}end\n`))
  await file.close()
  expect([log.next(false), log.next(false)]).toEqual([[expect.stringContaining("the log was shortened")], ["end"]])
})
