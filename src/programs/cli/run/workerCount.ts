import { availableParallelism } from "node:os"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { describeFailure, exec } from "../../../layers/platform/exec.js"
import { safeLine } from "../../views/terminal.js"
import { UsageError } from "../exit.js"
import { cpuQuota } from "./cpuQuota.js"
import type { Plan } from "./plan.js"
import { findPython } from "./program.js"

/** Only torch knows which devices its build can use. Without torch there is no accelerator for `auto` to find. */
const countDevices = `
import importlib.util, sys
kind, count = sys.argv[1], 0
if kind != "auto" or importlib.util.find_spec("torch"):
    import torch
    name = {"gpu": "cuda", "auto": "accelerator" if hasattr(torch, "accelerator") else "cuda"}.get(kind, kind)
    device = getattr(torch, name, None)
    count = device.device_count() if device and device.is_available() else 0
print("\\n%d" % count)
`

const askTorch = Effect.fnUntraced(function* (python: string, kind: string) {
  const result = yield* exec([python, "-c", countDevices, kind], { timeout: "5 minutes" })
  // Warnings may come before the count and after it.
  const count = result.output.match(/^\d+$/gm)?.at(-1)
  if (result.status === 0 && count !== undefined) return Number(count)
  const cause = result.status === undefined ? "no answer in 5 min" : safeLine(describeFailure(result), 200)
  return yield* new UsageError({
    message: `--nproc-per-node ${kind}: ${python} could not count the devices (${cause}). Give a number.`
  })
})

type Warn = (message: string) => Effect.Effect<void>

const countCpus = Effect.fnUntraced(function* (asked: string, warn: Warn) {
  const [count, quota] = [availableParallelism(), yield* cpuQuota()]
  const fitting = Math.max(1, Math.floor(quota))
  if (fitting < count) {
    const cpus = `${Number(quota.toFixed(2))} CPU${quota === 1 ? "" : "s"}`
    yield* warn(
      `--nproc-per-node ${asked} starts ${count} workers, but the cgroup's CPU quota is ${cpus}, so they will be throttled. Give --nproc-per-node ${fitting} to fit it.`
    )
  }
  return count
})

/** `--nproc-per-node` as a number. */
export const countWorkers = Effect.fnUntraced(function* (
  { flags }: Plan,
  warn: Warn
): Effect.fn.Return<number, UsageError> {
  const asked = flags.nprocPerNode ?? 1
  if (typeof asked === "number") return asked
  const python = findPython(process.env)
  if (asked === "cpu" || (asked === "auto" && Either.isLeft(python))) return yield* countCpus(asked, warn)
  const devices = yield* askTorch(yield* python, asked)
  if (devices > 0) return devices
  if (asked === "auto") return yield* countCpus(asked, warn)
  return yield* new UsageError({
    message: `--nproc-per-node ${asked}: PyTorch sees no ${asked.toUpperCase()} on this machine.`
  })
})
