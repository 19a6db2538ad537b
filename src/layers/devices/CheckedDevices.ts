import { hostname } from "node:os"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { InsufficientClusterResourcesError } from "../../errors/devices.js"
import { formatLimit } from "../../errors/format.js"
import { WorkerHealthCheckFailedError } from "../../errors/worker.js"
import { Devices } from "../../services/Devices.js"
import type { Journal } from "../../services/Journal.js"
import { defaultSettings } from "../../services/Settings.js"
import { exec } from "../platform/exec.js"
import { makeSayOnce } from "./notices.js"
import { queryGpus } from "./nvidia.js"

export interface Options {
  /** A shell command that must exit with 0. */
  readonly command?: string | undefined
  /** The `nvidia-smi` program, if the visible GPUs are to be checked. */
  readonly nvidiaSmi?: string | undefined
  /** Whether each worker needs a GPU of its own. Otherwise, fewer GPUs than workers is only a warning. */
  readonly gpuEach?: boolean | undefined
  /** The deadline of a check. 15 minutes by default. */
  readonly startupTimeout?: Duration.DurationInput | undefined
}

const failed = (check: string, failure: string) =>
  new WorkerHealthCheckFailedError({ ranks: [], host: hostname(), check, failure })

const make = Effect.fnUntraced(function* ({ command, gpuEach, nvidiaSmi, startupTimeout }: Options) {
  const devices = yield* Devices
  const sayOnce = yield* makeSayOnce
  const timeout = Duration.decode(startupTimeout ?? defaultSettings.startupTimeout)
  let workers = 0
  let counted = false

  const checkCommand = Effect.gen(function* () {
    if (command === undefined) return
    const { output, status } = yield* exec(["/bin/sh", "-c", command], { timeout })
    if (status === 0) return
    const ending =
      status === undefined
        ? `it did not finish. ${formatLimit("--startup-timeout (startupTimeout)", timeout)}`
        : `it ended with ${typeof status === "number" ? `exit code ${status}` : status}`
    // The command's own text may hold a secret, and the error is stored.
    return yield* failed("--device-check", output === "" ? ending : `${ending}\n${output}`)
  })

  const checkGpus = Effect.gen(function* () {
    if (nvidiaSmi === undefined) return
    const { failure, visible, warnings } = yield* queryGpus(nvidiaSmi, timeout)
    for (const warning of warnings) yield* sayOnce("warning", warning)
    if (failure !== undefined)
      return yield* failed("nvidia-smi", `${failure}\nIf the job does not use that GPU, pass --no-gpu-check`)
    if (visible === undefined || visible >= workers) return
    if (gpuEach) return yield* failed("nvidia-smi", `only ${visible} GPUs are left for ${workers} workers`)
    yield* sayOnce("warning", `there are ${workers} workers, but the number of visible GPUs is ${visible}`)
  })

  /** Too few from the start is the user's mistake, which no restart mends. A GPU that goes later is the node's fault. */
  const countGpus = Effect.gen(function* () {
    if (nvidiaSmi === undefined || !gpuEach || counted) return
    counted = true
    const { visible } = yield* queryGpus(nvidiaSmi, timeout)
    if (visible === undefined || visible >= workers) return
    const reason = "each worker needs a visible GPU. If they share GPUs or use none, pass --no-gpu-check"
    return yield* new InsufficientClusterResourcesError({ ranks: [], needed: workers, available: visible, reason })
  })

  return Devices.of({
    place: Effect.tap(devices.place, (placement) => {
      workers = placement.workers.length
      return countGpus
    }),
    check: Effect.all([devices.check, checkGpus, checkCommand], { discard: true }).pipe(
      Effect.withSpan("regroup.devices.check", { captureStackTrace: false })
    )
  })
})

/** Adds checks before each attempt to another `Devices` layer. */
export const layer = (options: Options): Layer.Layer<Devices, never, Devices | Journal> =>
  Layer.effect(Devices, make(options))
