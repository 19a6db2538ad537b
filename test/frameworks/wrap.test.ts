import { dirname, join } from "node:path"
import { describe, expect, it } from "vitest"
import { readEvents, readResult, regroup, root, workspace } from "../support/job.js"
import { frameworksPython, lacks } from "../support/tools.js"

const files = {
  "hang.py": `
import time, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    time.sleep(1000)
dist.barrier()`,
  "echo.py": `
import os, sys, time
print(os.environ["RANK"], os.environ["WORLD_SIZE"], "REGROUP_SOCKET" in os.environ, sys.executable, *sys.argv[1:], end=";\\n")
if "fail" in sys.argv and os.environ["RANK"] == "1":
    raise KeyError("mine")
if "wait" in sys.argv:
    time.sleep(1000)`,
  // As torchtune does, and then each other way into torchrun.
  "tool.py": `
import os, runpy, signal, subprocess, sys
from torch.distributed import launch
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import get_args_parser, run

def call(line):
    args = get_args_parser().parse_args(line.split())
    args.standalone, args.log_dir, args.own = True, None, "value"
    return run(args)

print("returned", call("--nproc_per_node 1 echo.py -- a --tee"), signal.getsignal(signal.SIGTERM).name)
try:
    call("--nproc_per_node 2 --redirects 1 echo.py fail")
except ChildFailedError as error:
    rank, failure = error.get_first_failure()
    print("raised", rank, failure.local_rank, failure.exitcode, "KeyError: 'mine'" in failure.message)
launch.main(["echo.py", "legacy"])
sys.argv[1:] = ["echo.py", "runpy"]
runpy.run_module("torch.distributed.run", run_name="__main__")
subprocess.run([sys.executable, "-m", "torch.distributed.run", "echo.py", "module"], check=True)
subprocess.run([os.path.join(os.path.dirname(sys.executable), "torchrun"), "echo.py", "path"], check=True)`
}

const bin = dirname(frameworksPython)
const accelerate = `${bin}/accelerate launch --multi_gpu --num_processes 2 --main_process_port 0`

const run = (line: string, more = {}) => {
  const cwd = workspace(files)
  const env = { PYTHON_EXEC: "", HF_HUB_OFFLINE: "1", HF_HOME: cwd, GLOO_SOCKET_IFNAME: "lo", PYTHONUNBUFFERED: "1" }
  return { ...regroup(line.split(" "), { cwd, env: { ...env, ...more } }), runDir: join(cwd, "run") }
}

describe.skipIf(lacks("frameworks"))("regroup wrap", { timeout: 600_000 }, () => {
  it.each([
    ["2.10", frameworksPython],
    ...(lacks("old-torch") ? [] : [["2.1", join(root, ".tools/old-torch/bin/python")]])
  ])("catches each way into torchrun %s, and answers as it does", async (_, python) => {
    const { code, stderr, stdout } = await run(`wrap -- ${python} tool.py`).finished
    expect(code, stderr).toBe(0)
    const rank = (args: string) => `0 1 True ${python} ${args};`
    expect(stdout.trim().split("\n")).toEqual([
      rank("a --tee"),
      "returned None SIG_DFL",
      "raised 1 1 1 True",
      ...["--local-rank=0 legacy", "runpy", "module", "path"].map(rank)
    ])
  })

  it("restarts Trainer warm under accelerate launch, from a snapshot", async () => {
    const script = `${root}examples/hf_trainer.py --steps=30 --step-time=0.1 --save-every=100 --crash-at=25`
    const job = run(`wrap --max-restarts=1 --auto-resume --warm=on --run-dir=run -- ${accelerate} ${script}`)
    const { code, stderr, stdout } = await job.finished
    expect(code, stderr).toBe(0)
    expect(stdout).toContain("ended at step 30")
    expect(stderr).toMatch(/rank 1 .*ValueError: bad batch at step 25.*resuming from the snapshot of step \d+/s)
    const started = readEvents(job.runDir).filter(({ _tag, attempt }) => _tag === "RankStarted" && attempt === 1)
    expect(started).toMatchObject([{ warm: true }, { warm: true }])
  })

  it("names a hung rank under accelerate launch, which fails with torch's error", async () => {
    const job = run(`wrap --collective-timeout=3s --init-timeout=5m --run-dir=run -- ${accelerate} hang.py`)
    const { code, stderr } = await job.finished
    expect(code).toBe(1)
    expect(readResult(job.runDir).failure).toMatchObject({ ranks: [1], category: "hang" })
    expect(stderr).toMatch(/ChildFailedError: hang.py failed: rank 1 has not reached .*hang.py:6/)
  })

  it("stops accelerate launch on SIGTERM", async () => {
    const job = run(`wrap -- ${accelerate} echo.py wait`)
    await job.waitFor(/wait;/)
    job.child.kill("SIGTERM")
    expect(await job.finished).toMatchObject({ code: 143, stderr: expect.stringContaining("SignalException") })
  })
})

describe.skipIf(lacks("frameworks"))("a rank that is another launcher", () => {
  it.each([
    "-m torch.distributed.run --standalone --nproc-per-node=2 echo.py",
    "-m accelerate.commands.launch --num_processes=1 echo.py"
  ])("is named once: %s", async (line) => {
    const { code, stderr } = await run(line, { PYTHON_EXEC: frameworksPython }).finished
    expect(code, stderr).toBe(0)
    expect(stderr.match(/children are unwatched.*regroup wrap/g)).toHaveLength(1)
  })
})
