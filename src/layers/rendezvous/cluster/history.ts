import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import type { ChargedFailure } from "../../../services/Attempt.js"
import { failureKey, lastCharge } from "./coordinator.js"
import { type Job, stored } from "./records.js"
import type { StoreSession } from "./storeSession.js"

/** How many failures a node remembers between its decisions. If it needs more, it reads them from the store. */
const keptFailures = 32
const readsAtOnce = 16

/**
 * Tracks the failures that spent a restart and that this node's restart schedule has not yet been given. Any node may
 * have to decide, and its schedule must first catch up with the others' decisions. It reads only those that it lacks,
 * and each by itself, since together they may be more than one answer can hold.
 */
export const makeHistory = (session: StoreSession) => {
  let replayed = 0
  let seen: ReadonlyArray<ChargedFailure> = []
  const note = (job: Job) => {
    const charge = lastCharge(job)
    const isNext = replayed + seen.length === job.restarts - 1
    if (charge !== undefined && isNext && seen.length < keptFailures) seen = [...seen, charge]
  }
  const read = (index: number) =>
    Effect.map(
      session.retrying("been able to read it", session.backend.store.get(failureKey(session, index))),
      (entry) => Option.toArray(stored.failure.decode(entry?.value))
    )
  const unreplayed = Effect.fnUntraced(function* (job: Job) {
    const known = replayed + seen.length
    const lacking = Array.from({ length: job.restarts - known }, (_, index) => known + index)
    return [...seen, ...(yield* Effect.forEach(lacking, read, { concurrency: readsAtOnce })).flat()]
  })
  const markReplayed = (job: Job) => {
    replayed = job.restarts
    seen = []
  }
  return { note, unreplayed, markReplayed }
}
export type History = ReturnType<typeof makeHistory>
