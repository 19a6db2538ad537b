import type * as Effect from "effect4/Effect"
import type * as Layer from "effect4/Layer"
import * as Core from "../index.js"
import type { JobError } from "./errors.js"
import { schemasToCore } from "./launch/arguments.js"
import type { Schemas } from "./launch/options.js"
import type { WorkerServices } from "./services.js"
import type { Readiness } from "./shapes.js"
import { inApplication } from "./worker/inApplication.js"
import { workerToCore } from "./worker/workerToCore.js"

export interface RunWorkerOptions<A, E, S = never, EW = never> extends Schemas<A, E> {
  /** `manual`: the worker calls `monitor.ready` itself. By default it is ready once its Effect has started. */
  readonly readiness?: Readiness | undefined
  /** Built in each attempt, on the worker's services. It may replace them, and add others. */
  readonly workerLayer?: Layer.Layer<S, EW, WorkerServices> | undefined
}

/**
 * The entry point of a worker process: runs the Effect as this process's rank, and then ends the process. SIGTERM,
 * SIGINT and SIGHUP interrupt it, so its finalizers run.
 *
 * @example
 * ```ts
 * import { Schema } from "effect"
 * import { Collective, runWorker } from "effect-regroup/v4"
 *
 * // Give this module to `launch`, with the same Schema.
 * runWorker(Collective.use((group) => group.allReduce(1)), { success: Schema.Number })
 * ```
 */
export const runWorker = <A, E, DE = unknown, S = never, EW = never>(
  worker: Effect.Effect<A, E, WorkerServices | NoInfer<S>> &
    ([Exclude<E | EW, JobError>] extends [DE]
      ? unknown
      : { readonly "the error Schema must also cover": Exclude<E | EW, JobError | DE> }),
  options: RunWorkerOptions<A, DE, S, EW> = {}
): void =>
  Core.runWorker(inApplication(workerToCore(worker, options.workerLayer)), {
    ...schemasToCore(options),
    readiness: options.readiness
  })
