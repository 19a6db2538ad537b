import * as Effect from "effect/Effect"
import type { Journal } from "../services/Journal.js"
import type { LocalWorkers, WorkerEvent } from "../services/WorkerGroup.js"

/**
 * Each node remembers the job's last checkpoint, and tells each attempt's watchdog of it. So a checkpoint folder that has
 * vanished is not taken for a new one, whichever node leads by then.
 */
export const rememberCheckpoints = ({ lastCheckpoint }: Journal["Type"]) => {
  let known: WorkerEvent | undefined = lastCheckpoint && { _tag: "CheckpointKnown", ...lastCheckpoint, own: false }
  return (workers: LocalWorkers): Effect.Effect<LocalWorkers> =>
    Effect.as(known === undefined ? Effect.void : workers.events.offer(known), {
      events: workers.events,
      stop: (verdict, grace) => workers.stop(verdict, grace),
      command: (command) => {
        if (command._tag !== "Send" || command.message._tag !== "CheckpointReached") return workers.command(command)
        const { path, step } = command.message
        return Effect.sync(() => {
          known = { _tag: "CheckpointKnown", path, step, own: true }
        })
      }
    })
}
