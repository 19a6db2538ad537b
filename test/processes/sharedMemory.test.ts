import { spawn } from "node:child_process"
import { closeSync, existsSync, openSync, readFileSync, rmSync, writeFileSync } from "node:fs"
import { join } from "node:path"
import { describe, expect, it } from "@effect/vitest"
import * as Effect from "effect/Effect"
import { onTestFinished } from "vitest"
import { makeSharedMemory } from "../../src/layers/worker-group/cleanup/sharedMemory.js"
import { regroup, until, workspace } from "../support/job.js"
import { lacks } from "../support/tools.js"

const madeIn = (cwd: string) => readFileSync(join(cwd, "made"), "utf8").trim().split("\n")

/** Above the kernel's highest pid, so that what is named after it has a dead maker. */
const dead = 2 ** 22 + process.pid

/** Makes a file in /dev/shm for the length of the test. */
const shared = (name: string) => {
  const path = `/dev/shm/${name}`
  onTestFinished(() => rmSync(path, { force: true }))
  writeFileSync(path, "")
  return path
}

const prelude = `
import glob, mmap, os, signal, tempfile, time
def note(*paths):
    with open("made", "a") as made: made.write("".join(f"{path}\\n" for path in paths))
def left(): return [path for path in open("made").read().split() if os.path.exists(path)]
if os.environ["REGROUP_ATTEMPT"] == "1":
    print("left", left())
    os._exit(0)
`

/** Each rank makes what NCCL, OpenMP and multiprocessing do, and then only SIGKILL ends it. */
const leaker = `${prelude}
from multiprocessing import get_context, shared_memory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
descriptor, nccl = tempfile.mkstemp(prefix="nccl-", dir="/dev/shm")
marker = f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}"
open(marker, "w").close()
segment, lock = shared_memory.SharedMemory(create=True, size=1), get_context("spawn").Lock()
note(marker, f"/dev/shm/{segment.name}", f"/dev/shm/sem.{lock._semlock.name[1:]}", nccl)
from multiprocessing.resource_tracker import _resource_tracker as tracker
while os.getpgid(tracker._pid) == os.getpgrp(): time.sleep(0.01)
time.sleep(0.3)  # Longer than the launcher rests from watching a busy folder.
print("made", os.getpid())
time.sleep(3600)`

describe.skipIf(lacks("python"))("shared memory", () => {
  const start = async (cwd: string) => {
    const flags = ["--nproc-per-node=2", "--max-restarts=1", "--warm=off", "--shutdown-timeout=0.1"]
    const job = regroup([...flags, "job.py"], { cwd })
    const [, rank] = await job.waitFor(/made (\d+)\n.*made \d+\n/s)
    onTestFinished(() => {
      for (const path of made) rmSync(path, { force: true })
    })
    const made = madeIn(cwd)
    expect(made.filter(existsSync)).toHaveLength(8)
    return { job, made, rank: Number(rank) }
  }

  it("of killed ranks is gone before the next attempt, and another's stays", async () => {
    const { job, rank } = await start(workspace({ "job.py": leaker }))
    const others = [`nccl-${dead}`, `torch_${dead}_1_0`, `__KMP_REGISTERED_LIB_${dead}_0`].map(shared)
    process.kill(rank, "SIGKILL")
    expect(await job.finished).toMatchObject({ code: 0, stdout: expect.stringContaining("left []\nleft []") })
    expect(others.filter(existsSync)).toEqual(others)
  })

  it("is freed after SIGKILL of the launcher too, but for NCCL's", async () => {
    const { job, made } = await start(workspace({ "job.py": leaker }))
    job.child.kill("SIGKILL")
    const left = () => made.filter((path) => !path.includes("nccl-") && existsSync(path))
    await until(
      () => `${left()} to go`,
      () => left().length === 0
    )
  })

  it.skipIf(lacks("torch"))("of a loader that shares by the file system is gone before the next attempt", async () => {
    const cwd = workspace({
      "job.py": `${prelude}
import torch
torch.multiprocessing.set_sharing_strategy("file_system")
batches = list(torch.utils.data.DataLoader(torch.ones(4), num_workers=2))
note(*(f"/dev/shm{batch.untyped_storage()._share_filename_cpu_()[1].decode()}" for batch in batches))
print("held", len(left()))
os.kill(os.getpid(), signal.SIGKILL)`
    })
    const { stdout } = await regroup(["--max-restarts=1", "--warm=off", "job.py"], { cwd }).finished
    expect(stdout).toBe("held 4\nleft []\n")
  })
})

describe("whose shared memory is freed", () => {
  const makeForThisProcess = makeSharedMemory({ has: () => false, list: () => [process.pid] })

  it.scopedLive("NCCL's file goes once the process that was seen with it lets it go, though that lives on", () =>
    Effect.gen(function* () {
      const memory = yield* makeForThisProcess
      const path = shared(`nccl-${dead}`)
      const descriptor = openSync(path, "r")
      memory.claim()
      memory.free(new Set())
      expect(existsSync(path)).toBe(true)
      closeSync(descriptor)
      memory.free(new Set())
      expect(existsSync(path)).toBe(false)
    })
  )

  // A child has its parent's files from its fork to its exec, and multiprocessing's tracker outlives its rank.
  it.scopedLive("NCCL's file is the parent's, when its child has it too", () =>
    Effect.gen(function* () {
      const tree = [process.pid]
      const memory = yield* makeSharedMemory({ has: () => false, list: () => tree })
      const path = shared(`nccl-${dead}`)
      const descriptor = openSync(path, "r")
      const child = spawn("sleep", ["3600"], { stdio: [descriptor] })
      onTestFinished(() => void child.kill("SIGKILL"))
      tree.push(Number(child.pid))
      memory.claim()
      closeSync(descriptor)
      memory.free(new Set())
      expect(existsSync(path)).toBe(false)
    })
  )

  it.scopedLive("NCCL's file is claimed though its maker was slow to hold it", () =>
    Effect.gen(function* () {
      const memory = yield* makeForThisProcess
      const path = shared(`nccl-${dead}`)
      for (let look = 0; look < 3; look++) memory.claim()
      const descriptor = openSync(path, "r")
      memory.claim()
      closeSync(descriptor)
      memory.free(new Set())
      expect(existsSync(path)).toBe(false)
    })
  )

  it.scopedLive("a pid that comes round again takes over OpenMP's marker, but not the tensors", () =>
    Effect.gen(function* () {
      const earlier = [`__KMP_REGISTERED_LIB_${dead}_${process.getuid?.()}`, `torch_${dead}_1_0`].map(shared)
      const memory = yield* makeForThisProcess
      memory.free(new Set())
      expect(earlier.map(existsSync)).toEqual([true, true])
      memory.free(new Set([dead]))
      expect(earlier.map(existsSync)).toEqual([false, true])
    })
  )
})
