/** The core's errors as Effect 4's classes. Their fields and messages are defined in src/errors alone. */
import * as Schema from "effect4/Schema"
import { errorClass } from "./errorClass.js"

export class UserExceptionWithTraceback extends errorClass<UserExceptionWithTraceback>()(
  "UserExceptionWithTraceback"
) {}
export class WorkerExitedError extends errorClass<WorkerExitedError>()("WorkerExitedError") {}
export class SectionTimeoutError extends errorClass<SectionTimeoutError>()("SectionTimeoutError") {}
export class JobInterruptedError extends errorClass<JobInterruptedError>()("JobInterruptedError") {}
export class RunFolderError extends errorClass<RunFolderError>()("RunFolderError") {}
export class RequestError extends errorClass<RequestError>()("RequestError") {}
export class ResizeError extends errorClass<ResizeError>()("ResizeError") {}

export class WorkerHealthCheckTimeoutError extends errorClass<WorkerHealthCheckTimeoutError>()(
  "WorkerHealthCheckTimeoutError"
) {}
export class WorkerHealthCheckFailedError extends errorClass<WorkerHealthCheckFailedError>()(
  "WorkerHealthCheckFailedError"
) {}

export const HealthCheckError = Schema.Union([WorkerHealthCheckTimeoutError, WorkerHealthCheckFailedError])
export type HealthCheckError = typeof HealthCheckError.Type
export const isHealthCheckError: (value: unknown) => value is HealthCheckError = Schema.is(HealthCheckError)

export class WorkerGroupStartupTimeoutError extends errorClass<WorkerGroupStartupTimeoutError>()(
  "WorkerGroupStartupTimeoutError"
) {}
export class WorkerGroupStartupFailedError extends errorClass<WorkerGroupStartupFailedError>()(
  "WorkerGroupStartupFailedError"
) {}

export const StartupError = Schema.Union([WorkerGroupStartupTimeoutError, WorkerGroupStartupFailedError])
export type StartupError = typeof StartupError.Type
export const isStartupError: (value: unknown) => value is StartupError = Schema.is(StartupError)

export class CollectiveTimeoutError extends errorClass<CollectiveTimeoutError>()("CollectiveTimeoutError") {}
export class BroadcastCollectiveTimeoutError extends errorClass<BroadcastCollectiveTimeoutError>()(
  "BroadcastCollectiveTimeoutError"
) {}

export const AnyCollectiveTimeoutError = Schema.Union([CollectiveTimeoutError, BroadcastCollectiveTimeoutError])
export type AnyCollectiveTimeoutError = typeof AnyCollectiveTimeoutError.Type
export const isCollectiveTimeoutError: (value: unknown) => value is AnyCollectiveTimeoutError =
  Schema.is(AnyCollectiveTimeoutError)

export class CollectiveMismatchError extends errorClass<CollectiveMismatchError>()("CollectiveMismatchError") {}
export class CollectiveAbortedError extends errorClass<CollectiveAbortedError>()("CollectiveAbortedError") {}
export class CollectiveUsageError extends errorClass<CollectiveUsageError>()("CollectiveUsageError") {}

export const CollectiveError = Schema.Union([
  ...AnyCollectiveTimeoutError.members,
  CollectiveMismatchError,
  CollectiveAbortedError,
  CollectiveUsageError
])
export type CollectiveError = typeof CollectiveError.Type
export const isCollectiveError: (value: unknown) => value is CollectiveError = Schema.is(CollectiveError)

export class StreamSyncTimeoutError extends errorClass<StreamSyncTimeoutError>()("StreamSyncTimeoutError") {}
export class StreamSyncFailedError extends errorClass<StreamSyncFailedError>()("StreamSyncFailedError") {}

export const StreamError = Schema.Union([StreamSyncTimeoutError, StreamSyncFailedError])
export type StreamError = typeof StreamError.Type
export const isStreamError: (value: unknown) => value is StreamError = Schema.is(StreamError)

export class CheckpointManagerInitializationError extends errorClass<CheckpointManagerInitializationError>()(
  "CheckpointManagerInitializationError"
) {}
export class CheckpointWriteError extends errorClass<CheckpointWriteError>()("CheckpointWriteError") {}
export class CheckpointReadError extends errorClass<CheckpointReadError>()("CheckpointReadError") {}

export const CheckpointError = Schema.Union([
  CheckpointManagerInitializationError,
  CheckpointWriteError,
  CheckpointReadError
])
export type CheckpointError = typeof CheckpointError.Type
export const isCheckpointError: (value: unknown) => value is CheckpointError = Schema.is(CheckpointError)

export class InsufficientClusterResourcesError extends errorClass<InsufficientClusterResourcesError>()(
  "InsufficientClusterResourcesError"
) {}
export class RankTableError extends errorClass<RankTableError>()("RankTableError") {}

export const DeviceError = Schema.Union([InsufficientClusterResourcesError, RankTableError])
export type DeviceError = typeof DeviceError.Type
export const isDeviceError: (value: unknown) => value is DeviceError = Schema.is(DeviceError)

export class NodeLostError extends errorClass<NodeLostError>()("NodeLostError") {}
export class StoreLostError extends errorClass<StoreLostError>()("StoreLostError") {}
export class RendezvousRefusedError extends errorClass<RendezvousRefusedError>()("RendezvousRefusedError") {}

export const ClusterError = Schema.Union([NodeLostError, StoreLostError, RendezvousRefusedError])
export type ClusterError = typeof ClusterError.Type
export const isClusterError: (value: unknown) => value is ClusterError = Schema.is(ClusterError)

/** Everything that can end an attempt or a job. */
export const JobError = Schema.Union([
  UserExceptionWithTraceback,
  WorkerExitedError,
  SectionTimeoutError,
  JobInterruptedError,
  ...HealthCheckError.members,
  ...StartupError.members,
  ...CollectiveError.members,
  ...StreamError.members,
  ...CheckpointError.members,
  ...DeviceError.members,
  ...ClusterError.members
])
export type JobError = typeof JobError.Type
export const isJobError: (value: unknown) => value is JobError = Schema.is(JobError)
