export * from "./errors.js"
export type { JobEvent, JournalEntry } from "./events.js"
export { Inbox } from "./Inbox.js"
export type { FiberLaunchOptions, LaunchOptions, Output, ProcessLaunchOptions } from "./launch/options.js"
export { launch } from "./launch.js"
export { maxArrayBytes, maxPayloadBytes } from "./limits.js"
export { type LaunchError, type LocalError, narrowErrors, type UserFailure, unwrapErrors } from "./preciseErrors.js"
export * as Restart from "./Restart.js"
export * as EtcdRendezvous from "./rendezvous/EtcdRendezvous.js"
export * as HostedRendezvous from "./rendezvous/HostedRendezvous.js"
export type { Rendezvous } from "./rendezvous/Rendezvous.js"
export { type RunWorkerOptions, runWorker } from "./runWorker.js"
export {
  type Checkpoint,
  type CheckpointFolder,
  Checkpoints,
  Collective,
  DeviceStream,
  type Group,
  Monitor,
  type Pending,
  Recovery,
  Snapshots,
  type Subgroup,
  type WorkerServices
} from "./services.js"
export type {
  JobStatus,
  Metrics,
  NumericArray,
  OutputLine,
  Readiness,
  ReduceOp,
  SaveOptions,
  WorkerProgram
} from "./shapes.js"
export { type Job, start } from "./start.js"
export * as CustomDeviceStream from "./worker/CustomDeviceStream.js"
export * as ThreadDeviceStream from "./worker/ThreadDeviceStream.js"
