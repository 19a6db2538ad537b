/** The options of `launch`: the table of settings, and those that only a program can give. */
import type * as Layer from "effect/Layer"
import type * as Schedule from "effect/Schedule"
import type { Subscriber } from "../../layers/journal/feed.js"
import type { Readiness, WorkerServices } from "../../layers/worker/session.js"
import type { Output } from "../../layers/worker-group/spec/options.js"
import type { Devices } from "../../services/Devices.js"
import type { Journal } from "../../services/Journal.js"
import type { Rendezvous } from "../../services/Rendezvous.js"
import type { checkpointRows, InputsOf, jobRows, OptionsOf, watchdogRows } from "../../services/Settings.js"
import type { WorkerGroup } from "../../services/WorkerGroup.js"
import type { LaunchError, Schemas } from "./outcomes.js"

type Rows = Omit<typeof jobRows, "restart"> & Omit<typeof watchdogRows, "outputTimeout">

/** What fibers print does not pass through the supervisor. */
type ProcessRows = Pick<typeof watchdogRows, "outputTimeout">

interface OtherOptions<E, RS, RO, EZ, RZ, Checkpoints> {
  /** A number of restarts, or a Schedule that gets each root cause. By default `REGROUP_MAX_RESTARTS`, or none. */
  readonly restart?: number | Schedule.Schedule<unknown, NoInfer<LaunchError<E>>, RS> | undefined
  /** Where checkpoints go, and which are kept. With no `directory` or `runDir`, fibers keep theirs in memory. */
  readonly checkpoints?: Checkpoints | undefined
  /** How this node meets the others. By default it is the only one. */
  readonly rendezvous?: Layer.Layer<Rendezvous, EZ, RZ> | undefined
  /** Runs beside the job with its events. The stream ends with the job, and `launch` lets the observer finish. */
  readonly observe?: Subscriber<RO> | undefined
}

/**
 * Most options that are left out are read from `Config`: `hangWarn` as `REGROUP_HANG_WARN`. `Duration.infinity` is off.
 * `E` is the worker's error. The other parameters are what the options themselves need, or can fail with.
 */
export interface LaunchOptions<E = unknown, RS = never, RO = never, EZ = never, RZ = never>
  extends OptionsOf<Rows>,
    OtherOptions<E, RS, RO, EZ, RZ, OptionsOf<typeof checkpointRows>> {}

/** What `launch` takes: `LaunchOptions`, also in the command's spellings. */
export interface LaunchInputs<E, RS, RO, EZ, RZ>
  extends InputsOf<Rows>,
    OtherOptions<E, RS, RO, EZ, RZ, InputsOf<typeof checkpointRows>> {}

/** Fibers need the Schemas only with a `rendezvous`, for results and failures that come from other nodes. */
export interface FiberLaunchOptions<A, E, AI = A, EI = E> extends Schemas<A, E, AI, EI> {
  /** `manual`: each worker calls `monitor.ready` itself. By default it is ready once its Effect has started. */
  readonly readiness?: Readiness | undefined
}

export interface ProcessLaunchOptions<A, E, AI = A, EI = E> extends Schemas<A, E, AI, EI>, InputsOf<ProcessRows> {
  /** Whether a module's next processes are started ahead of a restart. Where it is given, it overrides `warm`. */
  readonly standby?: boolean | undefined
  /** Where the processes' text goes. By default, to this process's own standard streams. */
  readonly output?: Output | undefined
}

/** Layers of one's own. Each is given the services that it stands in for, so it may wrap them or replace them. */
export interface OwnLayers<ED, RD, EG, RG> {
  /** Decides how many ranks this node runs and on which devices, and checks those before each attempt. */
  readonly devices?: Layer.Layer<Devices, ED, RD> | undefined
  /** Starts and stops the ranks. */
  readonly workerGroup?: Layer.Layer<WorkerGroup, EG, RG> | undefined
}

/** What the job does not itself give to those layers. */
export type NeedsOf<RD, RG> = Exclude<RD, Devices | Journal> | Exclude<RG, WorkerGroup | Journal>

export interface WorkerLayer<S, EW, RW> {
  /**
   * Built for each rank in each attempt, on the worker's services. It may replace `Collective`, `Monitor` or
   * `DeviceStream`, and add services. For a process, give it to `runWorker`.
   */
  readonly workerLayer?: Layer.Layer<S, EW, RW> | undefined
}

/** What a worker still needs, once it has its own services and those of its `workerLayer`. */
export type WorkerNeeds<R, S, RW> = Exclude<Exclude<R, S> | RW, WorkerServices>

/** All the options, with their types forgotten. */
export type AnyOptions = LaunchInputs<unknown, unknown, unknown, unknown, unknown> &
  FiberLaunchOptions<unknown, unknown, unknown, unknown> &
  ProcessLaunchOptions<unknown, unknown, unknown, unknown> &
  OwnLayers<unknown, unknown, unknown, unknown> &
  WorkerLayer<never, unknown, unknown>
