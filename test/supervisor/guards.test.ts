import { Arbitrary, FastCheck } from "effect"
import * as Regroup from "effect-regroup"
import { expect, it } from "vitest"

const errors = [...Regroup.JobError.members, Regroup.RunFolderError].flatMap((member) =>
  FastCheck.sample(Arbitrary.make<Regroup.JobError | Regroup.RunFolderError, unknown, never>(member), {
    seed: 1,
    numRuns: 1
  })
)

const timeouts = ["CollectiveTimeoutError", "BroadcastCollectiveTimeoutError"]

const accepted = {
  isJobError: errors.map(({ _tag }) => _tag).filter((tag) => tag !== "RunFolderError"),
  isHealthCheckError: ["WorkerHealthCheckTimeoutError", "WorkerHealthCheckFailedError"],
  isStartupError: ["WorkerGroupStartupTimeoutError", "WorkerGroupStartupFailedError"],
  isCollectiveTimeoutError: timeouts,
  isCollectiveError: [...timeouts, "CollectiveMismatchError", "CollectiveAbortedError", "CollectiveUsageError"],
  isStreamError: ["StreamSyncTimeoutError", "StreamSyncFailedError"],
  isCheckpointError: ["CheckpointManagerInitializationError", "CheckpointWriteError", "CheckpointReadError"],
  isDeviceError: ["InsufficientClusterResourcesError", "RankTableError"],
  isClusterError: ["NodeLostError", "StoreLostError", "RendezvousRefusedError"]
}

it.each(Object.entries(Regroup).filter(([name]) => /^is\w+Error$/.test(name)))(
  "%s accepts its own errors, and refuses the others and anything that only looks like one",
  (name, guard) => {
    expect(errors.filter(guard).map(({ _tag }) => _tag)).toEqual(accepted[name])
    const copies = errors.map((error) => ({ ...error }))
    expect([...copies, new Error("no"), accepted[name][0], null, undefined].filter(guard)).toEqual([])
  }
)
