import * as Effect from "effect/Effect"
import type { WorkerMessage } from "../../../services/Protocol.js"
import type { Activity } from "../../../services/protocol/stop.js"

/** What a teardown needs to know of a process that has the Python probe. */
export interface PythonProcess {
  /** Opens at each `Activity`. */
  readonly answered: Effect.Latch
  activity?: Activity
  /** Its last position was a wait for other ranks. */
  waits: boolean
  raised: boolean
  readonly finalizing: Effect.Latch
}

/** Brings a rank's processes up to date with a message from one of them. */
export const notePython = (pythons: Map<number, PythonProcess>, pid: number, message: WorkerMessage): void => {
  if (message._tag === "Hello" && message.client === "python") {
    const [answered, finalizing] = [Effect.unsafeMakeLatch(), Effect.unsafeMakeLatch()]
    pythons.set(pid, { answered, finalizing, waits: false, raised: false })
  }
  const python = pythons.get(pid)
  if (python === undefined) return
  if (message._tag === "Position") python.waits = (message.waits?.length ?? 0) > 0
  if (message._tag === "Raised") python.raised = true
  if (message._tag === "Finalizing") python.finalizing.unsafeOpen()
  if (message._tag === "Activity") {
    python.activity = message
    python.answered.unsafeOpen()
  }
}
