import * as Effect from "effect/Effect"
import type { WorkerEvent } from "../../../../services/WorkerGroup.js"
import type { RankState, Watch } from "../../engine/rule.js"
import { ofExit } from "../blame/evidence.js"

/**
 * A rank that `should_stop` has told to stop is finished, however it ends. Scripts exit with 143 there, and to take that
 * for a failure would tear down the rank that is still saving. Gives the event that the rules are to hear, if any.
 */
export const excuseLeavers = (watch: Watch) => {
  const told = new Map<number, "leaving" | "gone">()

  const warn = (cause: string) =>
    watch.record({
      _tag: "Notice",
      level: "warning",
      topic: "stop",
      message: `while stopping, ${cause}`,
      attempt: watch.attempt.number
    })

  const finished = (rank: number): WorkerEvent => {
    told.set(rank, "gone")
    return { _tag: "Exited", rank, code: 0, signal: null, lastOutput: "", outOfMemory: false }
  }

  return (event: WorkerEvent, from: RankState): Effect.Effect<WorkerEvent | undefined> | undefined => {
    const said = event._tag === "Said" ? event.message : undefined
    if (said?._tag === "Stopping") told.set(from.rank, "leaving")
    const state = told.get(from.rank)
    if (state === undefined) return undefined
    // Its exit handlers may still save, so an exception waits for the exit.
    if (state === "gone" || said?._tag === "Raised") return Effect.succeed(undefined)
    if (said?._tag === "Fail") return Effect.as(warn(said.error.message), finished(from.rank))
    if (event._tag !== "Exited" || event.code === 0) return undefined
    const usual = event.code === 143 || event.signal === "SIGTERM"
    return Effect.as(usual ? Effect.void : warn(ofExit(from, event, undefined).error.message), finished(from.rank))
  }
}
