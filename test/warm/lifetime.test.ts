import { describe, expect, it } from "vitest"
import { descendantsOf, templatesOf } from "../support/descendants.js"
import { isAlive, until } from "../support/job.js"
import { lacks } from "../support/tools.js"
import { startJob } from "./support.js"

/** Each attempt waits for a file of its number. All but the third then fail. */
const train = `
from helpers import *
import regroup, signal
signal.signal(signal.SIGUSR1, lambda *_: print("got SIGUSR1"))
regroup.barrier()
say()
wait_for(f"go.{attempt}")
fail_until(2)
`

const startHeld = async (attempt: number) => {
  const job = startJob({ "train.py": train })
  for (let earlier = 0; earlier < attempt; earlier++) job.touch(`go.${earlier}`)
  for (const rank of [0, 1]) await job.waitFor(new RegExp(`"rank": ${rank}, "attempt": ${attempt}`))
  // The template's parent, the template and two spares.
  const templates = await until("the spares", () => templatesOf(job.pid).length === 4 && templatesOf(job.pid))
  const finish = () => {
    for (const each of [0, 1, 2]) job.touch(`go.${each}`)
    return job.outcome()
  }
  return { job, templates, finish }
}

const gone = (pids: ReadonlyArray<number>) => until(`the end of ${pids}`, () => !pids.some(isAlive))

describe.skipIf(lacks("python"))("the template", () => {
  it("is replaced after one cold start if it dies", async () => {
    const { finish, templates } = await startHeld(0)
    process.kill(templates[1] ?? Number.NaN, "SIGKILL")
    await gone(templates)
    const { code, notices, warm } = await finish()
    expect({ code, warm }).toEqual({ code: 0, warm: [false, false, true] })
    expect(notices).toEqual(["attempt 1 starts cold: the template has died"])
  })

  it("can die under running ranks, whose exit status is still told", async () => {
    const { finish, templates } = await startHeld(1)
    process.kill(templates[1] ?? Number.NaN, "SIGKILL")
    await gone(templates.slice(1))
    const { attempts, code, warm } = await finish()
    expect({ code, warm }).toEqual({ code: 0, warm: [false, true, false] })
    expect(attempts[1].failure).toMatchObject({ ranks: [0], code: 3 })
  })

  it("can die with its parent, and the ranks' end is still seen", async () => {
    const { finish, templates } = await startHeld(1)
    for (const pid of templates.slice(0, 2)) process.kill(pid, "SIGKILL")
    await gone(templates)
    const { attempts, code } = await finish()
    expect(code).toBe(0)
    expect(attempts[1].failure.ranks).toEqual([0])
  })

  it("is not waited for without limit", async () => {
    const { finish, templates } = await startHeld(0)
    process.kill(templates[1] ?? Number.NaN, "SIGSTOP")
    const { code, notices, warm } = await finish()
    expect({ code, warm }).toEqual({ code: 0, warm: [false, false, false] })
    expect(notices[0]).toMatch(/^attempt 1 starts cold: the template was not ready in /)
    expect(templates.filter(isAlive)).toEqual([])
  })

  it("outlives a scheduler's signals and the loss of a spare, and ends with the job", async () => {
    const { finish, job, templates } = await startHeld(1)
    for (const pid of templates) for (const name of ["SIGUSR1", "SIGUSR2", "SIGTERM"]) process.kill(pid, name)
    job.child.kill("SIGUSR1")
    await job.waitFor(/got SIGUSR1[\s\S]*got SIGUSR1/)
    process.kill(templates[3] ?? Number.NaN, "SIGKILL")
    await until("another spare", () => templatesOf(job.pid).some((pid) => !templates.includes(pid)))
    const { code, warm } = await finish()
    expect({ code, warm }).toEqual({ code: 0, warm: [false, true, true] })
    expect(templates.filter(isAlive)).toEqual([])
  })

  it("dies, with its ranks, when the launcher is killed", async () => {
    const { job } = await startHeld(1)
    const descendants = descendantsOf(job.pid)
    expect(descendants.length).toBeGreaterThanOrEqual(6)
    job.child.kill("SIGKILL")
    await gone(descendants)
  })

  it("is not started where no restart is allowed", async () => {
    const job = startJob({ "train.py": train }, ["--max-restarts=0", "train.py"])
    await job.waitFor(/@[\s\S]*@/)
    expect(templatesOf(job.pid)).toEqual([])
  })
})
