import * as Effect from "effect/Effect"
import type { WorkerEvent } from "../../../../services/WorkerGroup.js"
import { perAttempt } from "../../engine/rule.js"
import { ofExit } from "../blame/evidence.js"

/**
 * A rank that `should_stop` has told to stop counts as finished, however it ends. Scripts often exit with 143 there, and
 * to take that for a failure would tear down a rank that is still saving.
 */
export const stoppedRanks = perAttempt((watch) => {
  const told = new Map<number, "leaving" | "gone">()

  const warn = (cause: string) => watch.warn("stop", `while stopping, ${cause}`)

  const finished = (rank: number): WorkerEvent => {
    told.set(rank, "gone")
    return { _tag: "Exited", rank, code: 0, signal: null, lastOutput: "", outOfMemory: false }
  }

  return {
    intercept: (event, from) => {
      const said = event._tag === "Said" ? event.message : undefined
      if (said?._tag === "Stopping") told.set(from.rank, "leaving")
      const state = told.get(from.rank)
      if (state === undefined) return undefined
      // After an exception, the rank's exit handlers may still save. It is finished only once it has exited.
      if (state === "gone" || said?._tag === "Raised") return Effect.succeed(undefined)
      if (said?._tag === "Fail") return Effect.as(warn(said.error.message), finished(from.rank))
      if (event._tag !== "Exited" || event.code === 0) return undefined
      const usual = event.code === 143 || event.signal === "SIGTERM"
      return Effect.as(usual ? Effect.void : warn(ofExit(from, event, undefined).error.message), finished(from.rank))
    }
  }
})
