import { mkdirSync, readFileSync, writeFileSync } from "node:fs"
import { dirname, join } from "node:path"
import { readEvents, readResult, regroup, workspace } from "../support/job.js"

export const script = (name: string): string => readFileSync(new URL(`scripts/${name}`, import.meta.url), "utf8")

/** A workspace in which files under `site-packages/` stand in for installed packages. */
export const project = (files: Record<string, string>): string => {
  const cwd = workspace()
  for (const [name, text] of Object.entries(files)) {
    mkdirSync(dirname(join(cwd, name)), { recursive: true })
    writeFileSync(join(cwd, name), text)
  }
  return cwd
}

/** The lines that a script printed with `say`, or with `@` ahead of JSON. */
export const said = (output: string) => [...output.matchAll(/^@(\{.*\})$/gm)].map((match) => JSON.parse(match[1] ?? ""))

const helpers = `
import json, os, sys, time
rank, attempt = int(os.environ["RANK"]), int(os.environ["REGROUP_ATTEMPT"])
def say(**facts):
    os.write(1, f"@{json.dumps(dict(rank=rank, attempt=attempt, pid=os.getpid(), **facts))}\\n".encode())
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)
def fail_until(last):
    """Once every rank has got here, rank 0 fails."""
    open(f"reached.{attempt}.{rank}", "w").close()
    for other in range(int(os.environ["WORLD_SIZE"])):
        wait_for(f"reached.{attempt}.{other}")
    if attempt < last:
        sys.exit(3) if rank == 0 else time.sleep(600)
`

export const startJob = (files: Record<string, string>, args: ReadonlyArray<string> = ["train.py"], env = {}) => {
  const cwd = project({ "helpers.py": helpers, ...files })
  const flags = ["--nproc-per-node=2", "--max-restarts=9", "--restart-backoff=off", "--run-dir=run"]
  const running = regroup([...flags, ...args], { cwd, env: { PYTHONPATH: join(cwd, "site-packages"), ...env } })
  const runDir = join(cwd, "run")
  const outcome = async () => {
    const finished = await running.finished
    const { attempts } = readResult(runDir)
    return {
      ...finished,
      attempts,
      warm: attempts.map(({ warm }: { warm: boolean }) => warm),
      said: said(finished.stdout).sort((a, b) => a.attempt - b.attempt || a.rank - b.rank),
      notices: readEvents(runDir).flatMap((event) => (event.topic === "warm" ? [event.message] : []))
    }
  }
  return { ...running, cwd, outcome, touch: (name: string) => writeFileSync(join(cwd, name), "") }
}
