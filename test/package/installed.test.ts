import { join } from "node:path"
import { expect, it } from "vitest"
import { descendantsNamed } from "../support/descendants.js"
import { isAlive, readResult, regroup, start, until, workspace } from "../support/job.js"
import { project } from "../support/project.js"

const worker = `
import { Effect } from "effect"
import { Collective, runWorker } from "effect-regroup"

const seen: string = [process.env.RANK, process.env.REGROUP_ATTEMPT, process.argv[2], process.execArgv.length].join()
runWorker(Effect.gen(function* () {
  const group = yield* Collective
  console.log("running", process.pid)
  while (process.argv[2] === "wait" && group.attempt === 0) yield* Effect.sleep(1000)
  return { seen, sum: yield* group.allReduce(1) }
}))`

const main = `
import { Effect, Stream } from "effect"
import { launch } from "effect-regroup"

const observe = Stream.runForEach((event) => Effect.sync(() => event._tag === "RankStarted" && console.log("warm", event.warm)))
console.log(JSON.stringify(await Effect.runPromise(launch({ module: "worker.ts", args: ["wait"] }, { worldSize: 2, restart: 1, observe }))))`

const standbysOf = (pid: number) => descendantsNamed(pid, "standby.js")

it("restarts a TypeScript worker from standbys, which its module cannot tell from a cold start", async () => {
  const cwd = project({ "worker.ts": worker, "main.js": main })
  const job = start(process.execPath, ["main.js"], { cwd })
  const [, pid] = await job.waitFor(/running (\d+)/)
  await until("the standbys", () => standbysOf(job.pid).length === 2)
  const standbys = standbysOf(job.pid)
  process.kill(Number(pid), "SIGKILL")

  const { code, stdout } = await job.finished
  expect(code, job.output()).toBe(0)
  expect(stdout.match(/warm \w+/g)).toEqual(["warm false", "warm false", "warm true", "warm true"])
  for (const standby of standbys) expect(stdout).toContain(`running ${standby}`)
  expect(stdout).toContain(JSON.stringify([0, 1].map((rank) => ({ seen: `${rank},1,wait,2`, sum: 2 }))))
})

it("leaves no standby behind when the command is stopped", async () => {
  const cwd = project({ "worker.ts": worker })
  const job = regroup(["--max-restarts=1", "worker.ts", "wait"], { cwd })
  const standby = await until(job.output, () => standbysOf(job.pid)[0])
  job.child.kill("SIGTERM")
  expect((await job.finished).code).toBe(143)
  expect(isAlive(standby)).toBe(false)
})

it("runs a worker with no supervisor as a group of one", async () => {
  const cwd = project({ "worker.js": worker.replace(": string", "") })
  expect(await start(process.execPath, ["worker.js"], { cwd }).finished).toMatchObject({
    code: 0,
    stdout: expect.stringContaining("running")
  })
})

it("regroup demo survives a crash and a hang without Python, and learns exactly what an undisturbed run does", async () => {
  const cwd = workspace()
  const demo = (...args: Array<string>) => regroup(["demo", ...args], { cwd, env: { PYTHON_EXEC: "none" } }).finished
  const [faulty, clean] = [await demo("--run-dir", "run"), await demo("--no-faults")]
  expect(faulty.code, faulty.stderr).toBe(0)
  expect(readResult(join(cwd, "run")).attempts.map(({ failure }) => failure)).toMatchObject([
    { _tag: "WorkerExitedError", ranks: [1] },
    { _tag: "CollectiveTimeoutError", ranks: [2] },
    null
  ])
  const losses = (text: string) => [...text.matchAll(/loss (\S+)/g)].map(([, loss]) => Number(loss))
  expect(losses(faulty.stdout)).toEqual(losses(clean.stdout))
  expect(losses(clean.stdout).at(-1)).toBeLessThan(losses(clean.stdout)[0] / 20)
})
