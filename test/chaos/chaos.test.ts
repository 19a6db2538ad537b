import { existsSync, readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { describe, expect, it } from "vitest"
import { checkBlame, defaultKinds, drawFaults } from "../../src/programs/cli/chaos/faults.js"
import { blaming } from "../processes/group.js"
import { isAlive, readResult, regroup, start, until, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

/**
 * Sums its steps, and resumes from a file. An attempt gets no further than its number allows, so that the job cannot end
 * before the faults do. With `forget` it loses the sum when it resumes.
 */
const main = `
import json, os, sys, time, regroup
from pathlib import Path
out, faults, forget = Path(sys.argv[1]), int(sys.argv[2]), "forget" in sys.argv
attempt = faults if "undisturbed" in out.parts else int(os.environ["REGROUP_ATTEMPT"])
if os.environ["RANK"] == "0":
    state = out / "state"
    step, total = json.loads(state.read_text()) if state.exists() else (0, 0)
    total = (0 if forget else total) + sum(range(step + 1, attempt + 2))
    state.write_text(json.dumps([attempt + 1, total]))
    (out / "total").write_text(str(total))
    (out / "pid").write_text(str(os.getpid()))
regroup.barrier()
if attempt < faults: time.sleep(1000)
`

const chaos = (line: string, files: Record<string, string> = { "main.py": main }) => {
  const cwd = workspace(files)
  return { ...regroup(["chaos", ...line.split(" ")], { cwd }), cwd }
}

describe.skipIf(lacks("python"))("regroup chaos", () => {
  it("takes a job through every kind of fault, and compares its output", async () => {
    const bystander = start("sleep", ["1000"])
    const job = "regroup --nproc-per-node 2 --health-check-timeout 3 main.py {out} 4"
    const { code, stderr, stdout } = await chaos(`--seed 1 --max-delay 0.1 --compare {out}/total --json -- ${job}`)
      .finished
    expect(code, stderr).toBe(0)
    const { faults, jobs, summary } = JSON.parse(stdout)
    expect(summary).toMatchObject({ ok: true, faults: 4, recovered: 4, outputsCompared: 1, outputsDiffering: 0 })
    const { attempts } = readResult(jobs[0].runDir)
    const verdicts = { kill: "WorkerExitedError", freeze: "WorkerHealthCheckTimeoutError", preempt: "Interrupted" }
    expect(Object.fromEntries(faults.map(({ kind, verdict }) => [kind, verdict]))).toEqual({
      ...verdicts,
      supervisor: null
    })
    for (const { attempt, rank, recoveredMillis } of faults) {
      expect(attempts[attempt].failure?.ranks[0] ?? null).toBe(rank)
      expect(recoveredMillis).toBeGreaterThan(0)
    }
    expect(isAlive(bystander.pid)).toBe(true)
  })

  it("runs several nodes on this machine, whatever store the command names, and kills one", async () => {
    const job = "--nnodes 1:3 --rdzv-backend etcd --rdzv-endpoint 127.0.0.1:1 main.py {out} 4"
    const line = `--seed 1 --max-delay 0.1 --faults 4 --kinds node,kill,preempt,supervisor --compare {out}/total --json`
    const { code, stderr, stdout } = await chaos(`${line} -- ${job}`).finished
    expect(code, stderr).toBe(0)
    const { faults, summary } = JSON.parse(stdout)
    expect(summary).toMatchObject({ ok: true, recovered: 4, outputsCompared: 1 })
    const { blamed, node, verdict } = faults.find(({ kind }) => kind === "node")
    expect([verdict, blamed]).toEqual(["NodeLostError", [node]])
  })

  it("stalls the run folder for longer than every deadline, and the job runs on", async () => {
    const script =
      "import time, regroup\nwhile True:\n  regroup.barrier(); regroup.report({'x': 1}); print('x' * 999); time.sleep(0.05)"
    const job = "--nnodes 2 --node-timeout 4 --health-check-timeout 4 --progress-timeout 4 main.py"
    const { code, stderr, stdout } = await chaos(`--faults 1 --kinds disk --stall 7 --max-delay 0.1 --json -- ${job}`, {
      "main.py": script
    }).finished
    expect(code, stderr).toBe(0)
    const [{ runDir, verdict }] = JSON.parse(stdout).faults
    expect(verdict).toBeNull()
    expect(readFileSync(join(runDir, "../console.log"), "utf8")).toContain(`not answered for 5 s, at ${runDir}/`)
  })

  it("fails a script whose resume code is wrong", async () => {
    const line = "--faults 1 --kinds kill --max-delay 0.1 --compare {out}/total -- main.py {out} 1 forget"
    const { code, stdout } = await chaos(line).finished
    expect(code).toBe(1)
    expect(stdout).toMatch(/1 {2}kill +0 +0 +0 .* ok\n/)
    expect(stdout).toContain("total differs from the undisturbed job's")
  })

  it("does not take the undisturbed job's file for a later job's", async () => {
    const script = `${main}if "undisturbed" in out.parts: Path("result").write_text("1")`
    const line = "--faults 1 --kinds kill --max-delay 0.1 --compare result -- main.py {out} 1"
    const { code, stdout } = await chaos(line, { "main.py": script }).finished
    expect([code, stdout]).toEqual([1, expect.stringContaining("the job did not write result")])
  })

  it("reports a stall: nothing notices a frozen rank that has no probe", async () => {
    const line = "--faults 1 --kinds freeze --max-delay 0.1 --ready-after 0.1 --timeout 8 -- --no-python sleep 1000"
    const { code, stdout } = await chaos(line).finished
    expect(code).toBe(1)
    expect(stdout).toMatch(/stall: the job gave no verdict in time[\s\S]*recovered from 0 of 1/)
  })

  it("reports a process that got away from the supervisor, and ends it", async () => {
    // The child keeps chaos's marker variable and drops the job's, which is the last.
    const script = `
import os, subprocess, time, regroup
markers = [name for name in os.environ if name.startswith("REGROUP_JOB_")]
env = {name: value for name, value in os.environ.items() if name != markers[-1]}
subprocess.run("setsid sleep 1000 > /dev/null 2>&1 & echo $! >> pids", shell=True, env=env)
regroup.barrier()
time.sleep(1000)`
    const run = chaos("--faults 1 --kinds kill --max-delay 0.1 -- --warm off main.py", { "main.py": script })
    const { code, stdout } = await run.finished
    expect([code, stdout]).toEqual([1, expect.stringMatching(/leak: still alive .* \(sleep\)/)])
    expect(readFileSync(join(run.cwd, "pids"), "utf8").trim().split("\n").map(Number).filter(isAlive)).toEqual([])
  })

  it("gives up on a job that cannot start", async () => {
    const { code, stdout } = await chaos("-- main.py", { "main.py": "import absent" }).finished
    expect([code, stdout]).toEqual([1, expect.stringMatching(/fails whenever it starts[\s\S]*No module named/)])
  })

  it.each(["SIGINT", "SIGKILL"] as const)("takes its job with it on %s", async (signal) => {
    const run = chaos("--dir here --seed 1 --max-delay 10h -- main.py {out} 1")
    const pid = await until("the rank", () => {
      const [folder = ""] = existsSync(join(run.cwd, "here")) ? readdirSync(join(run.cwd, "here")) : []
      const file = join(run.cwd, "here", folder, "job_0/out/pid")
      return existsSync(file) && Number(readFileSync(file, "utf8"))
    })
    run.child.kill(signal)
    expect(await run.finished).toMatchObject(signal === "SIGINT" ? { code: 130 } : { signal })
    await until("the rank to end", () => !isAlive(pid))
  })

  it.each([
    ["--kinds kil -- main.py", "--kinds must be a comma list of kill, freeze"],
    ["--kinds node -- main.py", "needs a job of several nodes"],
    ["--faults 2", "chaos needs a job"],
    ["-- absent.py", "absent.py"],
    ["-- --run-dir x main.py", "use its --dir"]
  ])("refuses %s before anything starts", async (line, message) => {
    const run = chaos(line)
    expect(await run.finished).toMatchObject({ code: 2, stderr: expect.stringContaining(message) })
    expect(readdirSync(run.cwd)).toEqual(["main.py"])
  })
})

describe("faults", () => {
  const draw = (seed: number) =>
    Effect.runSync(drawFaults({ seed, faults: 9, kinds: defaultKinds(1), maxDelay: Duration.seconds(1) }))

  it("follow from the seed, and cover every kind in each round", () => {
    expect(draw(5)).toEqual(draw(5))
    expect(draw(5)).not.toEqual(draw(6))
    expect(draw(5)).toHaveLength(9)
    expect(
      new Set(
        draw(5)
          .slice(4, 8)
          .map(({ kind }) => kind)
      ).size
    ).toBe(4)
  })

  it("must be blamed on their rank, and a pre-emption on none", () => {
    expect(checkBlame([1], blaming(1, [0]).outcome)).toBeUndefined()
    expect(checkBlame([0], blaming(1, [0]).outcome)?.message).toContain(
      "rank 0 was at fault, but the verdict was: rank 1"
    )
    expect(checkBlame([], blaming(1, []).outcome)?.kind).toBe("blame")
    expect(checkBlame([], { _tag: "Interrupted", signal: "SIGTERM" })).toBeUndefined()
  })
})
