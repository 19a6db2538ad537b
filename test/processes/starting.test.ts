/** Ranks start one by one, so anything may happen while only some of them run. */
import { existsSync, readdirSync, readFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import { Effect, Fiber } from "effect"
import { launch } from "effect-regroup"
import { isAlive, regroup, until, workspace } from "../support/job.js"
import { lacks, python } from "../support/tools.js"

const worldSize = 200

/** Every rank notes its pid and waits. Rank 0 sets these traps first. */
const script = (traps: string) =>
  `if [ $RANK = 0 ]; then ${traps}; fi; echo $$ > pid.$RANK; [ $RANK = 0 ] || exec sleep 1000; while :; do sleep 1; done`

const firstRank = (cwd: string) => until("the first rank", () => existsSync(join(cwd, "pid.0")))

describe("while the ranks are being started", () => {
  it.live("an interruption starts no more, and lets those that run print more than a pipe holds", () =>
    Effect.gen(function* () {
      const cwd = workspace()
      const lines: Array<string> = []
      const program = { command: "sh", args: ["-c", script("trap 'seq 30000; exit' TERM")], cwd }
      const job = yield* Effect.fork(launch(program, { worldSize, output: ({ line }) => void lines.push(line) }))
      yield* Effect.promise(() => firstRank(cwd))
      yield* Fiber.interrupt(job)
      const pids = readdirSync(cwd).map((name) => Number(readFileSync(join(cwd, name), "utf8")))
      expect(pids.length).toBeLessThan(worldSize)
      expect(pids.filter(isAlive)).toEqual([])
      expect(lines).toContain("30000")
    })
  )

  it.live.skipIf(lacks("python"))("an interruption of a warm restart also waits for what the first fork prints", () =>
    Effect.gen(function* () {
      const cwd = workspace({
        "main.py": `
import os, signal, sys, time
def leave(*_):
    print(*range(1, 30001), sep="\\n")
    sys.exit()
if os.environ["RANK"] == "0":
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0": sys.exit(1)
    signal.signal(signal.SIGTERM, leave)
    open("pid.0", "w").close()
time.sleep(1000)`
      })
      const lines: Array<string> = []
      const job = yield* Effect.fork(
        launch(
          { python: "main.py", cwd, env: { PYTHON_EXEC: python } },
          { worldSize: 32, restart: 1, output: ({ line }) => void lines.push(line) }
        )
      )
      yield* Effect.promise(() => firstRank(cwd))
      yield* Fiber.interrupt(job)
      expect(lines).toContain("30000")
    })
  )

  it("SIGUSR1 is not lost", async () => {
    const cwd = workspace()
    const traps = "trap '' TERM; trap 'echo heard; exit' USR1"
    const job = regroup(["--nproc-per-node", `${worldSize}`, "--no-python", "sh", "-c", script(traps)], { cwd })
    await firstRank(cwd)
    job.child.kill("SIGUSR1")
    const { stderr, stdout } = await job.finished
    expect(stdout).toBe("heard\n")
    // The other ranks have no handler.
    expect(stderr).toContain("SIGUSR1")
  })
})
