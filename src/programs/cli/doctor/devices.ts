import { availableParallelism } from "node:os"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { queryGpus } from "../../../layers/devices/nvidia.js"
import { survey } from "../../../layers/devices/survey.js"
import { fit } from "../../../layers/devices/table/fit.js"
import { findServer } from "../../../layers/devices/table/server.js"
import { namesIn } from "../../../layers/platform/files.js"
import { findExecutable } from "../../job/executables.js"
import type { Flags } from "../run/flags.js"
import { about, type Finding } from "./finding.js"

const devices = about("Devices")

const examineGpus = Effect.gen(function* () {
  const nvidiaSmi = findExecutable("nvidia-smi", process.env)
  if (nvidiaSmi === undefined) return [devices.ok("no NVIDIA GPUs: nvidia-smi is not on PATH")]
  const { failure, visible, warnings } = yield* queryGpus(nvidiaSmi)
  if (failure !== undefined) {
    return [devices.problem(`nvidia-smi says: ${failure}`, "Reset the GPU, or leave it out of CUDA_VISIBLE_DEVICES.")]
  }
  return [
    ...(visible === undefined ? [] : [devices.ok(`visible NVIDIA GPUs: ${visible}`)]),
    ...warnings.map((warning) => devices.note(warning, "Run nvidia-smi -q for the details."))
  ]
})

const examineTable = (flags: Flags, rankTable: string): ReadonlyArray<Finding> =>
  Either.gen(function* () {
    const { faulty, need, size, table, warnings } = yield* Either.mapLeft(
      survey({ ...flags, rankTable }),
      ({ error }) => error
    )
    const server = yield* findServer(table, rankTable, flags.serverId)
    const kept = yield* fit(table, need, faulty)
    return [
      devices.ok(`${rankTable}: ${kept.size} of ${size} devices would be used; this server is ${server.id}`),
      ...warnings.map((warning) => devices.note(warning, "HCCL may refuse it."))
    ]
  }).pipe(
    Either.getOrElse((error) => [devices.problem(error.message, "Correct the file, or the flags that name devices.")])
  )

export const examineDevices = (flags: Flags): Effect.Effect<ReadonlyArray<Finding>> =>
  Effect.map(examineGpus, (gpus) => {
    const npus = namesIn("/dev").filter((name) => /^davinci\d+$/.test(name)).length
    const rankTable = flags.rankTable ?? process.env.RANK_TABLE_FILE
    return [
      devices.ok(`CPU cores: ${availableParallelism()}; Ascend NPUs: ${npus}`),
      ...gpus,
      ...(rankTable ? examineTable(flags, rankTable) : [])
    ]
  })
