import * as Effect from "effect/Effect"
import type { Inspected, Workers } from "../../../services/WorkerGroup.js"
import type { Alarms } from "./alarms.js"

/** A node answers within two seconds. This bound is for one that is gone. */
const patienceMillis = 3000

interface Request {
  readonly key: string
  readonly waitingFor: Set<number>
  readonly answers: Array<Inspected>
  readonly finish: (answers: ReadonlyArray<Inspected>) => Effect.Effect<void>
}

export interface Inspections {
  readonly ask: (ranks: ReadonlyArray<number>, last: boolean, finish: Request["finish"]) => Effect.Effect<void>
  readonly answer: (answer: Inspected) => Effect.Effect<void>
}

/** Pairs `Inspect` commands with their answers. Each answer goes to the oldest request that lacks it. */
export const makeInspections = (workers: Workers, alarms: Alarms): Inspections => {
  const requests = new Set<Request>()
  let count = 0

  const close = (request: Request) =>
    Effect.suspend(() => {
      requests.delete(request)
      alarms.cancel(request.key)
      return request.finish(request.answers)
    })

  return {
    ask: (ranks, last, finish) =>
      Effect.suspend(() => {
        if (ranks.length === 0) return finish([])
        const request: Request = { key: `inspection ${count++}`, waitingFor: new Set(ranks), answers: [], finish }
        requests.add(request)
        alarms.set(request.key, alarms.now() + patienceMillis, close(request))
        return workers.command({ _tag: "Inspect", ranks, last })
      }),
    answer: (answer) => {
      for (const request of requests) {
        if (!request.waitingFor.delete(answer.rank)) continue
        request.answers.push(answer)
        return request.waitingFor.size === 0 ? close(request) : Effect.void
      }
      return Effect.void
    }
  }
}
