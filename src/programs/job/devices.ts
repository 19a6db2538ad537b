import { existsSync } from "node:fs"
import { join } from "node:path"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Layer from "effect/Layer"
import * as FixedDevices from "../../layers/devices/FixedDevices.js"
import type { Devices } from "../../services/Devices.js"
import { Journal } from "../../services/Journal.js"
import { UsageError } from "../cli/exit.js"
import type { Job } from "../cli/run/plan.js"
import { findExecutable } from "../cli/run/program.js"

type DevicesLayer = Layer.Layer<Devices, UsageError, Journal>

const fromTable = (job: Job, rankTable: string): DevicesLayer =>
  Layer.unwrapEffect(
    Effect.gen(function* () {
      const { faultFile, nprocPerNode, replicaSize, restoreRanks, serverId, shardGroups } = job.flags
      const sources = { rankTable, faultFile, replicaSize, restoreRanks, shardGroups }
      const [{ layer }, { survey }, { findServer }] = yield* Effect.promise(() =>
        Promise.all([
          import("../../layers/devices/RankTableDevices.js"),
          import("../../layers/devices/survey.js"),
          import("../../layers/devices/table/server.js")
        ])
      )
      // Bad input is refused before anything starts. Only a file that is there, and unfinished, is waited for.
      const found = survey(sources)
      const mistake = Either.isRight(found)
        ? Either.match(findServer(found.right.table, rankTable, serverId), {
            onLeft: (error) => error,
            onRight: () => undefined
          })
        : found.left.pending && existsSync(found.left.error.file)
          ? undefined
          : found.left.error
      if (mistake !== undefined) return yield* new UsageError({ message: mistake.message })
      if (nprocPerNode !== undefined) {
        const message = "the rank table sets the number of workers, so --nproc-per-node is not used"
        yield* (yield* Journal).record({ _tag: "Notice", level: "warning", topic: "devices", message })
      }
      return layer({
        ...sources,
        serverId,
        directory: join(job.runDir, "rank_tables"),
        startupTimeout: job.settings.startupTimeout,
        spansServers: job.topology._tag !== "OneNode"
      })
    })
  )

const placing = (job: Job): DevicesLayer => {
  const { faultFile, rankTable, replicaSize, restoreRanks, serverId, shardGroups } = job.flags
  const [flag] =
    Object.entries({
      "--replica-size": replicaSize,
      "--restore-ranks": restoreRanks,
      "--shard-groups": shardGroups,
      "--fault-file": faultFile,
      "--server-id": serverId
    }).find(([, value]) => value !== undefined) ?? []
  // Ascend images set RANK_TABLE_FILE for every job, so by itself it changes nothing.
  if (rankTable === undefined && flag === undefined) return FixedDevices.layer(job.workers)
  const table = rankTable ?? process.env.RANK_TABLE_FILE
  if (table) return fromTable(job, table)
  return Layer.fail(
    new UsageError({ message: `${flag} needs a rank table: give --rank-table, or set RANK_TABLE_FILE.` })
  )
}

export const devicesLayer = (job: Job): DevicesLayer => {
  const { deviceCheck: command, noGpuCheck, virtualLocalRank } = job.flags
  const visible = process.env.CUDA_VISIBLE_DEVICES?.trim()
  const hidden = visible === "" || visible?.startsWith("-")
  const nvidiaSmi = noGpuCheck || hidden ? undefined : findExecutable("nvidia-smi", process.env)
  if (command === undefined && nvidiaSmi === undefined) return placing(job)
  const options = {
    command,
    nvidiaSmi,
    // A job that names no GPU may well run on the CPUs of a machine that has one.
    gpuEach: visible !== undefined || virtualLocalRank,
    startupTimeout: Duration.min(job.settings.startupTimeout, job.settings.healthCheckTimeout)
  }
  const checked = Effect.promise(() => import("../../layers/devices/CheckedDevices.js"))
  return Layer.provide(Layer.unwrapEffect(Effect.map(checked, ({ layer }) => layer(options))), placing(job))
}
