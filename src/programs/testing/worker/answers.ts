/** What stands in for the supervisor of a `TestWorker`: it notes what the worker says, and grants what it asks. */
import type { JobError } from "../../../errors/job.js"
import { memoryFolder } from "../../../layers/checkpoint-store/memoryStorage.js"
import type { SupervisorMessage, WorkerMessage } from "../../../services/Protocol.js"
import type { CheckpointInfo } from "../../../services/protocol/checkpoint.js"
import type { Metrics } from "../../../services/protocol/lifecycle.js"

/** What a worker has told its supervisor. */
export interface Heard {
  /** Whether it has called `monitor.ready`. */
  readonly ready: boolean
  readonly reports: ReadonlyArray<{ readonly step: number | undefined; readonly metrics: Metrics }>
  /** The names of the sections that it has entered. */
  readonly sections: ReadonlyArray<string>
  /** Signalled errors, failed health checks and the defects of handlers. Each would have ended the attempt. */
  readonly failures: ReadonlyArray<JobError>
  readonly checkpoints: ReadonlyArray<CheckpointInfo>
}

export const makeAnswers = () => {
  const heard = {
    ready: false,
    reports: [] as Heard["reports"][number][],
    sections: [] as string[],
    failures: [] as JobError[],
    checkpoints: [] as CheckpointInfo[]
  }
  const saves = new Map<number, CheckpointInfo>()
  const stop = { asked: false }

  const answer = (message: WorkerMessage): SupervisorMessage | undefined => {
    if (message._tag === "Ready") heard.ready = true
    else if (message._tag === "Report") heard.reports.push({ step: message.step, metrics: message.metrics })
    else if (message._tag === "EnterSection") heard.sections.push(message.name)
    else if (message._tag === "Fail") heard.failures.push(message.error)
    else if (message._tag === "WatchStop") return { _tag: "StopPlan", call: stop.asked ? 0 : null }
    else if (message._tag === "FindSnapshot") return { _tag: "SnapshotFound", snapshot: null }
    else if (message._tag === "BeginSteps") return { _tag: "SnapshotsOver" }
    else if (message._tag === "FindCheckpoint") {
      return { _tag: "CheckpointFound", id: message.id, checkpoint: heard.checkpoints.at(-1) ?? null }
    } else if (message._tag === "BeginSave") {
      const { id, metrics, step } = message
      const path = `${memoryFolder}/save-${id}`
      saves.set(id, { path, step, metrics })
      return { _tag: "SaveOpened", id, path }
    } else if (message._tag === "EndSave") {
      const checkpoint = saves.get(message.id)
      if (checkpoint === undefined) return undefined
      heard.checkpoints.push(checkpoint)
      return { _tag: "SaveCommitted", id: message.id, checkpoint }
    }
    return undefined
  }

  const snapshot = (): Heard => ({
    ready: heard.ready,
    reports: [...heard.reports],
    sections: [...heard.sections],
    failures: [...heard.failures],
    checkpoints: [...heard.checkpoints]
  })
  return { answer, snapshot, stop }
}
