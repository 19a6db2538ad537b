import * as Effect from "effect/Effect"
import type { WorkerLink } from "../../services/WorkerLink.js"

/** The worker's end of the agreement in services/protocol/stop.ts. */
export const makeShouldStop = (link: WorkerLink["Type"]): Effect.Effect<Effect.Effect<boolean>> =>
  Effect.gen(function* () {
    const planned = yield* Effect.makeLatch()
    /** Undefined while calls are held. */
    let stopAt: number | undefined
    let calls = 0
    let watching = false
    let over = false

    const follow = (call: number | null) => {
      stopAt = call ?? Number.POSITIVE_INFINITY
      return planned.open
    }
    yield* link.on("StopPlan", ({ call }) => follow(call))
    yield* link.on("StopPoll", () => {
      stopAt = undefined
      planned.unsafeClose()
      return link.send({ _tag: "StopCount", calls })
    })
    yield* link.on("Teardown", () => {
      over = true
      return follow(null)
    })

    const shouldStop: Effect.Effect<boolean> = Effect.suspend(() => {
      if (!watching && !over) {
        watching = true
        return Effect.zipRight(link.send({ _tag: "WatchStop" }), shouldStop)
      }
      if (stopAt === undefined) return Effect.zipRight(planned.await, shouldStop)
      return ++calls === stopAt ? Effect.as(link.send({ _tag: "Stopping" }), true) : Effect.succeed(calls > stopAt)
    })
    return shouldStop
  })
