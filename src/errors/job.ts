import * as Schema from "effect/Schema"
import { CheckpointError } from "./checkpoint.js"
import { ClusterError } from "./cluster.js"
import { CollectiveError } from "./collective.js"
import { DeviceError } from "./devices.js"
import { Ranks } from "./fields.js"
import { StreamError } from "./stream.js"
import {
  HealthCheckError,
  SectionTimeoutError,
  StartupError,
  UserExceptionWithTraceback,
  WorkerExitedError
} from "./worker.js"

/** The job was asked to stop, as by a pre-emption. It is never retried, and no rank is to blame. */
export class JobInterruptedError extends Schema.TaggedError<JobInterruptedError>()("JobInterruptedError", {
  ranks: Ranks,
  signal: Schema.String
}) {
  override get message(): string {
    return `the job was stopped by ${this.signal}`
  }
}

/** Everything that can end an attempt or a job. */
export const JobError = Schema.Union(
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
)
export type JobError = typeof JobError.Type
export const isJobError: (value: unknown) => value is JobError = Schema.is(JobError)
