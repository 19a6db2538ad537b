import type * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import { WorkerGroup } from "../../services/WorkerGroup.js"
import type { WorkerServices } from "../worker/session.js"
import { makeFiberGroup, type Options } from "./fibers.js"

export type { Options }

/** Runs each rank as a fiber of this process. It does no I/O, so `TestClock` alone drives it. */
export const layer = <A, E, R>(
  worker: Effect.Effect<A, E, R>,
  options: Options = {}
): Layer.Layer<WorkerGroup, never, Exclude<R, WorkerServices>> =>
  options.recovery === "one-for-one"
    ? Layer.die(new TypeError('recovery: "one-for-one" is an option of launch and start, and not of a group'))
    : Layer.scoped(WorkerGroup, makeFiberGroup(worker, options))
