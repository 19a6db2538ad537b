import * as Effect from "effect/Effect"
import type * as Layer from "effect/Layer"
import type { WorkerGroupStartupFailedError } from "../../errors/worker.js"
import type { Journal } from "../../services/Journal.js"
import type { WorkerGroup } from "../../services/WorkerGroup.js"
import { processLayer } from "./process/processes.js"
import type { ProcessOptions, Program } from "./spec/options.js"

export type { Program }

export interface Options extends Omit<ProcessOptions, "ignoredSignals" | "rankEnv" | "rollsBack" | "telemetry"> {}

/** Runs each worker as a process, with torchrun's environment. None outlives the layer, or the supervisor. */
export const layer = (options: Options): Layer.Layer<WorkerGroup, WorkerGroupStartupFailedError, Journal> =>
  processLayer(options, (_host, cold) => Effect.succeed(cold))
