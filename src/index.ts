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
export * from "./errors/stream.js"
export * from "./errors/worker.js"
