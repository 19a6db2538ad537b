export * from "./errors/checkpoint.js"
export * from "./errors/cluster.js"
export {
  AnyCollectiveTimeoutError,
  BroadcastCollectiveTimeoutError,
  CollectiveAbortedError,
  CollectiveError,
  CollectiveMismatchError,
  CollectiveTimeoutError,
  CollectiveUsageError,
  isCollectiveError,
  isCollectiveTimeoutError
} from "./errors/collective.js"
export * from "./errors/devices.js"
export * from "./errors/job.js"
export * from "./errors/runFolder.js"
export * from "./errors/stream.js"
export * from "./errors/worker.js"
export type { CheckpointOptions } from "./layers/checkpoint-store/options.js"
export * as CheckedDevices from "./layers/devices/CheckedDevices.js"
export * as FixedDevices from "./layers/devices/FixedDevices.js"
export * as RankTableDevices from "./layers/devices/RankTableDevices.js"
export * as FileJournal from "./layers/journal/FileJournal.js"
export * as MemoryJournal from "./layers/journal/MemoryJournal.js"
export * as EtcdRendezvous from "./layers/rendezvous/EtcdRendezvous.js"
export * as HostedRendezvous from "./layers/rendezvous/HostedRendezvous.js"
export * as LocalRendezvous from "./layers/rendezvous/LocalRendezvous.js"
export * as RuleWatchdog from "./layers/watchdog/RuleWatchdog.js"
export * as CustomDeviceStream from "./layers/worker/device-stream/CustomDeviceStream.js"
export * as ThreadDeviceStream from "./layers/worker/device-stream/ThreadDeviceStream.js"
export type { Readiness, WorkerServices } from "./layers/worker/session.js"
export * as FiberWorkerGroup from "./layers/worker-group/FiberWorkerGroup.js"
export * as NodeWorkerGroup from "./layers/worker-group/NodeWorkerGroup.js"
export * as WarmWorkerGroup from "./layers/worker-group/WarmWorkerGroup.js"
export type { LaunchError, UserFailure } from "./programs/launch/outcomes.js"
export type { WorkerProgram } from "./programs/launch/program.js"
export { type FiberLaunchOptions, type LaunchOptions, launch, type ProcessLaunchOptions } from "./programs/launch.js"
export * as Restart from "./programs/Restart.js"
export { type RunWorkerOptions, runWorker } from "./programs/runWorker.js"
export { type SuperviseOptions, supervise } from "./programs/supervise.js"
export { type Checkpoint, type CheckpointFolder, Checkpoints, type SaveOptions } from "./services/Checkpoints.js"
export { Collective, type Group, type NumericArray, type Subgroup } from "./services/Collective.js"
export { DeviceStream, type Pending } from "./services/DeviceStream.js"
export { Devices, type Placement } from "./services/Devices.js"
export { JobEvent, Journal, type JournalEntry } from "./services/Journal.js"
export { Monitor } from "./services/Monitor.js"
export { maxPayloadBytes, type ReduceOp } from "./services/protocol/collective.js"
export type { Metrics } from "./services/protocol/lifecycle.js"
export { Recovery } from "./services/Recovery.js"
export { Rendezvous } from "./services/Rendezvous.js"
export { Shutdown } from "./services/Shutdown.js"
export type { RecoveryMode } from "./services/survivors.js"
export { Watchdog } from "./services/Watchdog.js"
export { WorkerGroup } from "./services/WorkerGroup.js"
