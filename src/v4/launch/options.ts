/** The options of `launch`, `start` and `runWorker`. They mean what the core's do, in src/programs/launch. */
import type * as Effect from "effect4/Effect"
import type * as Layer from "effect4/Layer"
import type * as Schedule from "effect4/Schedule"
import type * as Schema from "effect4/Schema"
import type * as Stream from "effect4/Stream"
import type { JournalEntry } from "../events.js"
import type { LaunchError } from "../preciseErrors.js"
import type { Rendezvous } from "../rendezvous/Rendezvous.js"
import type { WorkerServices } from "../services.js"
import type { OutputLine, ProcessSettings, Readiness, Settings } from "../shapes.js"

/**
 * Most options that are left out are read from `Config`: `hangWarn` as `REGROUP_HANG_WARN`. `Duration.infinity` is off.
 * `E` is the worker's error. The other parameters are what the options themselves need, or can fail with.
 */
export interface LaunchOptions<E = unknown, RS = never, RO = never, EZ = never, RZ = never> extends Settings {
  /** A number of restarts, or a Schedule that gets each root cause. By default `REGROUP_MAX_RESTARTS`, or none. */
  readonly restart?: number | Schedule.Schedule<unknown, NoInfer<LaunchError<E>>, never, RS> | undefined
  /** How this node meets the others. By default it is the only one. */
  readonly rendezvous?: Layer.Layer<Rendezvous, EZ, RZ> | undefined
  /** Runs beside the job with its events. The stream ends with the job, and `launch` lets the observer finish. */
  readonly observe?: ((events: Stream.Stream<JournalEntry>) => Effect.Effect<unknown, never, RO>) | undefined
}

/** What a worker process and its `launch` share, so that its result and its failure arrive with their types. */
export interface Schemas<A, E> {
  readonly success?: Schema.Codec<A, unknown> | undefined
  readonly error?: Schema.Codec<E, unknown> | undefined
}

/** Fibers need the Schemas only with a `rendezvous`, for results and failures that come from other nodes. */
export interface FiberLaunchOptions<A, E, S = never, EW = never, RW = never> extends Schemas<A, E> {
  /** `manual`: each worker calls `monitor.ready` itself. By default it is ready once its Effect has started. */
  readonly readiness?: Readiness | undefined
  /** Built for each rank in each attempt, on the worker's services. It may replace them, and add others. */
  readonly workerLayer?: Layer.Layer<S, EW, RW> | undefined
}

/** Where the text of worker processes goes: to this process's own streams, nowhere, to the logger, or to a function. */
export type Output =
  | "inherit"
  | "discard"
  | "logger"
  // biome-ignore lint/suspicious/noConfusingVoidType: a plain function may return nothing.
  | ((line: OutputLine) => Effect.Effect<unknown> | void)

export interface ProcessLaunchOptions<A, E> extends Schemas<A, E>, ProcessSettings {
  /** Where the processes' text goes. By default, to this process's own standard streams. */
  readonly output?: Output | undefined
}

/** What a worker still needs, once it has its own services and those of its `workerLayer`. */
export type WorkerNeeds<R, S, RW> = Exclude<Exclude<R, S> | RW, WorkerServices>

/** All the options, with their types forgotten. */
export type AnyOptions = LaunchOptions<unknown, unknown, unknown, unknown, unknown> &
  FiberLaunchOptions<unknown, unknown, never, unknown, unknown> &
  ProcessLaunchOptions<unknown, unknown>
