import * as Effect from "effect/Effect"
import type { ChargedFailure } from "../../../services/Attempt.js"
import { advance } from "./membership.js"
import { type Job, stored } from "./records.js"
import type { StoreSession, View } from "./storeSession.js"

/*
 * One node, the coordinator, watches the registrations and forms each attempt. Electing it only saves traffic: every
 * write is a compare-and-set, so two coordinators at once would do no harm.
 */

/** The latest verdict's failure, if it spent a restart. */
export const lastCharge = ({ last }: Job): ChargedFailure | undefined =>
  last?.chargedAt !== undefined && last.verdict.outcome._tag === "Failed"
    ? { error: last.verdict.outcome.error, at: last.chargedAt }
    : undefined

export const failureKey = ({ settings }: StoreSession, index: number): string => `${settings.keys.failures}${index}`

const formAttempts = Effect.fnUntraced(function* (session: StoreSession) {
  const { backend, clock, settings, view } = session
  const nodes = yield* session.watchNodes
  for (let unchangedSince = clock.now(); ; ) {
    const [seen, registered] = [view.value, nodes.value]
    const changed = Effect.raceFirst(view.changed(), nodes.changed())
    const timers = { now: session.jobClock(), unchangedFor: clock.now() - unchangedSince, lastCall: settings.lastCall }
    const next =
      registered === undefined ? Number.POSITIVE_INFINITY : advance(seen.job, [...registered.values()], timers)
    if (typeof next === "number") {
      const due = clock.now() + next
      if (
        yield* Effect.raceFirst(
          Effect.as(changed, true),
          Effect.as(
            clock.reach(() => due),
            false
          )
        )
      )
        unchangedSince = clock.now()
      continue
    }
    // Stored under its own key first, because the next verdict overwrites this failure in the job's record.
    const charge = seen.job.phase._tag === "Gathering" ? lastCharge(seen.job) : undefined
    if (charge !== undefined) {
      yield* session.retrying(
        "been able to write to it",
        backend.store.put(failureKey(session, seen.job.restarts - 1), stored.failure.encode(charge))
      )
    }
    yield* session.replace(seen, next)
    unchangedSince = clock.now()
  }
}, Effect.scoped)

/** Tries to become the coordinator whenever there is none, and forms attempts while it is. */
export const coordinate = (session: StoreSession): Effect.Effect<never> => {
  const { backend, settings, timing, view } = session
  const { id, keys } = settings
  const isOurs = ({ coordinator }: View) => coordinator?.value === id
  // A coordinator known to be dead is replaced at once, since its lease may have seconds to run.
  const isVacant = ({ job, revision, coordinator }: View) =>
    revision !== 0 &&
    job.phase._tag !== "Ended" &&
    (coordinator === undefined || (job.last?.dead.includes(coordinator.value) === true && !job.last.dead.includes(id)))

  return Effect.gen(function* () {
    const seen = yield* view.until((now) => (isOurs(now) || isVacant(now)) && now)
    if (isOurs(seen))
      return yield* Effect.raceFirst(
        formAttempts(session),
        view.until((now) => !isOurs(now))
      )
    const conditions = { lease: session.lease(), ifRevision: seen.coordinator?.revision ?? 0 }
    const claim = backend.store.put(keys.coordinator(seen.job.instance), id, conditions)
    const changed = view.until((now) => now.coordinator !== seen.coordinator)
    // A running attempt needs no coordinator, so its members train on if the store refuses.
    const isTraining = seen.job.phase._tag === "Running" && seen.job.members.some((member) => member.id === id)
    yield* isTraining
      ? Effect.ignore(claim)
      : Effect.raceFirst(session.retrying("been able to write to it", claim), changed)
    yield* Effect.timeoutOption(changed, timing.renewal)
  }).pipe(Effect.forever)
}
