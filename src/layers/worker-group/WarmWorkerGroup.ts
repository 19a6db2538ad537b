import type * as Layer from "effect/Layer"
import type { WorkerGroupStartupFailedError } from "../../errors/worker.js"
import type { Journal } from "../../services/Journal.js"
import type { WorkerGroup } from "../../services/WorkerGroup.js"
import { reuseProcesses } from "./launchers/reuse.js"
import { warmLauncher } from "./launchers/warm/launcher.js"
import * as NodeWorkerGroup from "./NodeWorkerGroup.js"
import { processLayer } from "./process/processes.js"

export interface Options extends NodeWorkerGroup.Options {
  /** Whether the first start is warm too. Off unless given. */
  readonly warmFirst?: boolean | undefined
}

/**
 * Like `NodeWorkerGroup.layer`, but restarts a Python program by forking a process that has already imported its
 * packages. Where that is not safe it starts cold, and says why in the journal. An Effect worker gets a standby.
 */
export const layer = (options: Options): Layer.Layer<WorkerGroup, WorkerGroupStartupFailedError, Journal> =>
  options.program._tag === "Python"
    ? processLayer(options, warmLauncher(options.program, options.warmFirst ?? false))
    : options.program._tag === "Node"
      ? processLayer(options, reuseProcesses({ inPlace: false, standby: true }))
      : NodeWorkerGroup.layer(options)
