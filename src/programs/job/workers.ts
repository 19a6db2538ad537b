/** Chooses the layer that starts a job's ranks. Each launcher is loaded only for a job that uses it. */
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import type { WorkerGroupStartupFailedError } from "../../errors/worker.js"
import type { Feed } from "../../layers/journal/feed.js"
import * as NodeWorkerGroup from "../../layers/worker-group/NodeWorkerGroup.js"
import { processLayer } from "../../layers/worker-group/process/processes.js"
import type { ProcessOptions } from "../../layers/worker-group/spec/options.js"
import type { Journal } from "../../services/Journal.js"
import type { JobSettings } from "../../services/Settings.js"
import type { WorkerGroup } from "../../services/WorkerGroup.js"

export type Workers<R = never> =
  /** A function, so that the command does not load the code of fibers, and fibers do no I/O to load it. */
  | { readonly _tag: "Fibers"; readonly layer: (settings: JobSettings) => Layer.Layer<WorkerGroup, never, R> }
  | ({
      readonly _tag: "Processes"
      /** `REGROUP_CALLER`, if Python's `regroup.launch` started the job and will fork its ranks. */
      readonly caller?: string | undefined
    } & Omit<ProcessOptions, "autoResume" | "grace" | "maxLogSize" | "maxRestarts" | "rollsBack" | "runDir">)

export const workersLayer = <R>(
  settings: JobSettings,
  workers: Workers<R>,
  restarts: { readonly limit: number | undefined; readonly possible: boolean }
): Layer.Layer<WorkerGroup, WorkerGroupStartupFailedError, R | Journal | Feed> => {
  if (workers._tag === "Fibers") return workers.layer(settings)
  const { caller, program } = workers
  const { autoResume, maxLogSize, runDir, shutdownTimeout: grace } = settings
  const rollsBack = settings.onNan === "rollback"
  const options = { ...workers, grace, maxRestarts: restarts.limit, runDir, autoResume, rollsBack, maxLogSize }
  const warm = settings.warm === "on" || (settings.warm === "auto" && restarts.possible)
  const standby = warm && program._tag === "Node"
  const inPlace = settings.recovery === "in-place" && program._tag !== "Python"

  return Layer.unwrapEffect(
    Effect.gen(function* () {
      if (caller !== undefined) {
        const { callerLayer } = yield* Effect.promise(() => import("./caller.js"))
        return callerLayer(options, caller)
      }
      if (warm && program._tag === "Python") {
        const { layer } = yield* Effect.promise(() => import("../../layers/worker-group/WarmWorkerGroup.js"))
        return layer({ ...options, warmFirst: settings.warm === "on" })
      }
      if (standby || inPlace) {
        const { reuseProcesses } = yield* Effect.promise(() => import("../../layers/worker-group/launchers/reuse.js"))
        return processLayer(options, reuseProcesses({ inPlace, standby }))
      }
      return NodeWorkerGroup.layer(options)
    })
  )
}
