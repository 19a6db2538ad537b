import * as Effect from "effect/Effect"
import type { ChargedFailure } from "../../../services/Attempt.js"
import { advance } from "./membership.js"
import { type Job, stored } from "./records.js"
import type { Session, View } from "./registration.js"

/*
 * One node, the steward, watches the registrations and forms each attempt. That only saves the others the trouble:
 * two stewards at once would do no harm.
 */

/** The latest verdict's failure, if it spent a restart. */
export const lastCharge = ({ last }: Job): ChargedFailure | undefined =>
  last?.chargedAt !== undefined && last.verdict.outcome._tag === "Failed"
    ? { error: last.verdict.outcome.error, at: last.chargedAt }
    : undefined

export const failureKey = ({ settings }: Session, index: number): string => `${settings.keys.failures}${index}`

const serve = Effect.fnUntraced(function* (session: Session) {
  const { backend, clock, settings, view } = session
  const nodes = yield* session.watchNodes
  for (let calmSince = clock.now(); ; ) {
    const [seen, registered] = [view.value, nodes.value]
    const changed = Effect.raceFirst(view.changed(), nodes.changed())
    const moment = { now: session.jobClock(), calmFor: clock.now() - calmSince, lastCall: settings.lastCall }
    const next =
      registered === undefined ? Number.POSITIVE_INFINITY : advance(seen.job, [...registered.values()], moment)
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
        calmSince = clock.now()
      continue
    }
    // The next verdict will take this failure's place in the record.
    const charge = seen.job.phase._tag === "Gathering" ? lastCharge(seen.job) : undefined
    if (charge !== undefined) {
      yield* session.persist(
        backend.store.put(failureKey(session, seen.job.restarts - 1), stored.failure.encode(charge))
      )
    }
    yield* session.replace(seen, next)
    calmSince = clock.now()
  }
}, Effect.scoped)

/** Stands for steward whenever there is none, and serves while elected. */
export const steward = (session: Session): Effect.Effect<never> => {
  const { backend, settings, timing, view } = session
  const { id, keys } = settings
  const isOurs = ({ steward }: View) => steward?.value === id
  // A dead node's lease may have seconds to run.
  const isVacant = ({ job, revision, steward }: View) =>
    revision !== 0 &&
    job.phase._tag !== "Ended" &&
    (steward === undefined || (job.last?.dead.includes(steward.value) === true && !job.last.dead.includes(id)))

  return Effect.gen(function* () {
    const seen = yield* view.until((now) => (isOurs(now) || isVacant(now)) && now)
    if (isOurs(seen))
      return yield* Effect.raceFirst(
        serve(session),
        view.until((now) => !isOurs(now))
      )
    const conditions = { lease: session.lease(), ifRevision: seen.steward?.revision ?? 0 }
    yield* Effect.ignore(backend.store.put(keys.steward(seen.job.instance), id, conditions))
    yield* Effect.timeoutOption(
      view.until((now) => now.steward !== seen.steward),
      timing.renewal
    )
  }).pipe(Effect.forever)
}
