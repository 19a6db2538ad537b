import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import type { Alarms } from "./alarms.js"

/** A limit on one wait. Times are on the scale of `Watch.now`. */
export interface Deadline {
  /** It replaces any deadline or alarm with this key, and `Watch.cancel` ends it. */
  readonly key: string
  /** When the wait began. */
  readonly since: number
  /**
   * The last progress, from which the wait counts again. Undefined excuses the wait for now. It is asked only when the
   * deadline could be due, so progress itself costs nothing.
   */
  readonly movedAt?: () => number | undefined
  /**
   * It is asked again before the deadline acts, so it may grow meanwhile. To apply one that has shrunk at once, set the
   * deadline again. An infinite limit never expires.
   */
  readonly limit: () => Duration.Duration
  /** Set for a wait that is not a rank's, so that time in which Regroup holds the ranks up counts too. */
  readonly unexcused?: true
  /** Runs once the wait has lasted `hangWarn`, and again each time that its length has doubled. */
  readonly warn?: () => Effect.Effect<void>
  /** Runs once, with the limit that ran out. The deadline is then over. */
  readonly expire: (limit: Duration.Duration) => Effect.Effect<void>
}

/** A wait as it stands at one moment. */
interface WaitSoFar {
  readonly since: number
  readonly limit: Duration.Duration
  /** How long it had lasted at its last warning, or 0 before the first. Undefined if it is never warned of. */
  readonly warnedAfter?: number | undefined
}

export interface Deadlines {
  /** Keeps a deadline on a timer. Setting one is cheap enough for every collective. */
  readonly deadline: (deadline: Deadline) => void
  /** What a deadline would do now. It is for a wait that only polling can reveal, and that needs no timer of its own. */
  readonly due: (wait: WaitSoFar) => "expire" | "warn" | undefined
}

/**
 * `heldUp` gives how much of the time since a moment Regroup itself has kept ranks waiting. Where limits may shrink by
 * themselves, each is asked again every `tick`.
 */
export const makeDeadlines = (
  alarms: Pick<Alarms, "now" | "set">,
  hangWarn: Duration.Duration,
  heldUp: (since: number) => number = () => 0,
  tick: number = Number.POSITIVE_INFINITY
): Deadlines => {
  const warnMillis = Duration.toMillis(hangWarn)

  const expiresAt = ({ limit, since }: WaitSoFar) => since + Duration.toMillis(limit)

  const warnsAt = ({ since, warnedAfter }: WaitSoFar) =>
    warnedAfter === undefined ? Number.POSITIVE_INFINITY : since + Math.max(warnMillis, 2 * warnedAfter, 1)

  const dueAt = (wait: WaitSoFar) =>
    Math.min(expiresAt(wait), warnsAt(wait), Number.isFinite(tick) ? alarms.now() + tick : tick)

  const due: Deadlines["due"] = (wait) => {
    const now = alarms.now()
    return now >= expiresAt(wait) ? "expire" : now >= warnsAt(wait) ? "warn" : undefined
  }

  const deadline = ({ expire, key, limit, movedAt, since, unexcused, warn }: Deadline): void => {
    let warnedAfter = warn === undefined ? undefined : 0

    const check: Effect.Effect<void> = Effect.suspend(() => {
      const now = alarms.now()
      const moved = movedAt === undefined ? since : movedAt()
      const from = Math.max(since, moved ?? now)
      const wait = { since: unexcused ? from : from + heldUp(from), limit: limit(), warnedAfter }
      const action = moved === undefined ? undefined : due(wait)
      if (action === "expire") return expire(wait.limit)
      if (action === "warn") warnedAfter = now - wait.since
      const next = dueAt({ ...wait, warnedAfter })
      // An excused wait whose limit is zero would otherwise be checked again and again, with no time passing.
      alarms.set(key, next > now ? next : now + 1, check)
      return action === "warn" && warn !== undefined ? warn() : Effect.void
    })

    alarms.set(key, dueAt({ since, limit: limit(), warnedAfter }), check)
  }

  return { deadline, due: (wait) => due({ ...wait, since: wait.since + heldUp(wait.since) }) }
}
