/** Chooses how a job's workers are counted and its devices checked. Each part is loaded only for a job that uses it. */
import { existsSync } from "node:fs"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Layer from "effect/Layer"
import { InputError } from "../../errors/settings.js"
import * as FixedDevices from "../../layers/devices/FixedDevices.js"
import type { Options } from "../../layers/devices/RankTableDevices.js"
import { Devices } from "../../services/Devices.js"
import { Journal } from "../../services/Journal.js"
import type { JobSettings } from "../../services/Settings.js"
import { findExecutable } from "./executables.js"
import type { Workers } from "./workers.js"

export interface RankTable extends Omit<Options, "startupTimeout"> {
  /** The user gave a number of workers as well, which the table overrides. */
  readonly overridesCount: boolean
}

const fromTable = Effect.fnUntraced(function* (table: RankTable, { startupTimeout }: JobSettings) {
  const [{ layer }, { survey }, { findServer }] = yield* Effect.promise(() =>
    Promise.all([
      import("../../layers/devices/RankTableDevices.js"),
      import("../../layers/devices/survey.js"),
      import("../../layers/devices/table/server.js")
    ])
  )
  // Bad input is refused before anything starts. Only a file that exists and is still being written is waited for.
  const mistake = Either.match(survey(table), {
    onLeft: ({ error, pending }) => (pending && existsSync(error.file) ? undefined : error),
    onRight: (found) => Either.getOrUndefined(Either.flip(findServer(found.table, table.rankTable, table.serverId)))
  })
  if (mistake !== undefined) return yield* new InputError({ message: mistake.message })
  if (table.overridesCount) {
    const message = "the rank table sets the number of workers, so --nproc-per-node is not used"
    yield* (yield* Journal).record({ _tag: "Notice", level: "warning", topic: "devices", message })
  }
  return layer({ ...table, startupTimeout })
})

/** How to check the workers' GPUs, if they can have any. */
const gpuCheck = (workers: Workers<unknown>) => {
  // The check looks at the GPUs that this process sees, which says nothing of workers that are given others.
  if (workers._tag === "Fibers" || workers.env?.CUDA_VISIBLE_DEVICES !== undefined) return undefined
  const visible = process.env.CUDA_VISIBLE_DEVICES?.trim()
  const hidden = visible === "" || visible?.startsWith("-")
  const nvidiaSmi = hidden ? undefined : findExecutable("nvidia-smi", process.env)
  // A job that names no GPU may well run on the CPUs of a machine that has one.
  return nvidiaSmi === undefined ? undefined : { nvidiaSmi, gpuEach: visible !== undefined || workers.virtualLocalRank }
}

export const devicesLayer = (
  settings: JobSettings,
  workers: Workers<unknown>,
  table: RankTable | undefined,
  counted: Devices["Type"] | undefined
): Layer.Layer<Devices, InputError, Journal> => {
  const fixed = counted === undefined ? FixedDevices.layer(settings.worldSize) : Layer.succeed(Devices, counted)
  const placed = table === undefined ? fixed : Layer.unwrapEffect(fromTable(table, settings))
  const command = settings.deviceCheck
  const gpus = settings.noGpuCheck ? undefined : gpuCheck(workers)
  if (command === undefined && gpus === undefined) return placed
  const startupTimeout = Duration.min(settings.startupTimeout, settings.healthCheckTimeout)
  const checked = Effect.map(
    Effect.promise(() => import("../../layers/devices/CheckedDevices.js")),
    ({ layer }) => layer({ ...gpus, command, startupTimeout })
  )
  return Layer.provide(Layer.unwrapEffect(checked), placed)
}
