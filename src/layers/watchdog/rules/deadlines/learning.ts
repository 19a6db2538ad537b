/** The limits that are `auto`. docs/hangs.md gives the reasons for these figures. */
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { formatDuration, formatRanks } from "../../../../errors/format.js"
import { categoryOf } from "../../../../errors/traits.js"
import { withNote } from "../../../../services/Attempt.js"
import type { Inspected } from "../../../../services/WorkerGroup.js"
import { learningTickOf } from "../../engine/intervals.js"
import { furthestStep } from "../../engine/ranks.js"
import { type JobRule, type LateWait, perAttempt, type Rule, type Watch } from "../../engine/rule.js"

/** A rank is looked at once it is this late. */
export const lateAfter = Duration.seconds(10)

/** Each limit in milliseconds at the least, and as a multiple of the longest such wait that ended well. */
const bounds = { still: { least: 140_000, times: 2 }, working: { least: 1_800_000, times: 10 } }
type Kind = keyof typeof bounds

/** The job is steady once it has moved in this many ticks. */
const steadyAfter = { inARow: 3, inAll: 10 }

/** The probe's own work, and a loader's idle processes, stay below these. Both are for each millisecond. */
const noise = { cpu: 0.05, io: 2 }

/** An attempt that still moves at so many times the age of the one that was ended has got past that place. */
const pastAge = 1.25

interface Lessons {
  readonly longest: Record<Kind, number>
  moves: number
  steady: boolean
  /** How often a limit has ended an attempt, since the job last got past such a place. */
  fired: number
  /** That place: the furthest step, and the attempt's age. */
  firedAt: { readonly step: number | undefined; readonly millis: number } | undefined
  /** The limits as the user last heard of them. */
  said: string | undefined
}

/** A late rank. */
interface Suspect {
  readonly since: number
  askedAt: number
  stillSince: number
  longestStill: number
  last: { readonly seen: Inspected; readonly at: number } | undefined
}

const hasWorked = (before: Inspected, { stack, usage }: Inspected, millis: number) => {
  const changed = (figure: keyof typeof noise) =>
    Math.abs((usage?.[figure] ?? 0) - (before.usage?.[figure] ?? 0)) > noise[figure] * millis
  return stack !== before.stack || usage?.inKernel === true || changed("cpu") || changed("io")
}

const inAttempt = (watch: Watch, lessons: Lessons): Rule => {
  const tick = learningTickOf(watch.settings)
  if (!Number.isFinite(tick)) return {}
  const suspects = new Map<number, Suspect>()
  let movesInARow = 0
  let lookedAt = watch.now()
  /** Why the limit that has run out was what it was. */
  let reason: string | undefined

  const limitOf = (kind: Kind) =>
    Math.max(bounds[kind].least, bounds[kind].times * lessons.longest[kind]) * 2 ** lessons.fired

  const basisOf = (kind: Kind) => {
    const { least, times } = bounds[kind]
    const longest = lessons.longest[kind]
    const base = times * longest > least ? `${times} times its longest of ${formatDuration(longest)}` : "the least"
    return `${formatDuration(limitOf(kind))} (${base}${lessons.fired > 0 ? `, times ${2 ** lessons.fired} after timeouts` : ""})`
  }

  const sayLimits = () => {
    const message = `the auto deadline now gives a late rank ${basisOf("still")} if it stands still, and ${basisOf("working")} if it works`
    if (!lessons.steady || lessons.said === message) return Effect.void
    lessons.said = message
    return watch.record({ _tag: "Notice", level: "info", topic: "deadline", message, attempt: watch.attempt.number })
  }

  const note = (seen: Inspected) => {
    const [suspect, at] = [suspects.get(seen.rank), watch.now()]
    if (suspect === undefined) return
    const { last } = suspect
    if (last === undefined || hasWorked(last.seen, seen, at - last.at)) suspect.stillSince = at
    suspect.longestStill = Math.max(suspect.longestStill, at - suspect.stillSince)
    suspect.last = { seen, at }
  }

  /** If the wait was no hang, it has by then been seen to end, and the limits allow for it. */
  const isPastFiring = ({ millis, step }: NonNullable<Lessons["firedAt"]>) =>
    (step !== undefined && (furthestStep(watch.ranks) ?? step) > step + 1) ||
    (movesInARow > 0 && watch.now() > pastAge * millis)

  const look: Effect.Effect<void> = Effect.suspend(() => {
    const now = watch.now()
    movesInARow = watch.ranks.some(({ movedAt }) => movedAt > lookedAt) ? movesInARow + 1 : 0
    if (movesInARow > 0) lessons.moves++
    lessons.steady ||= movesInARow >= steadyAfter.inARow || lessons.moves >= steadyAfter.inAll
    lookedAt = now
    for (const [rank, { askedAt, longestStill, since }] of suspects) {
      const movedAt = watch.ranks[rank]?.movedAt ?? 0
      const arrived = movedAt >= since + Duration.toMillis(lateAfter)
      if (arrived || now - askedAt > 2 * tick) suspects.delete(rank)
      if (!arrived) continue
      lessons.longest.working = Math.max(lessons.longest.working, movedAt - since)
      lessons.longest.still = Math.max(lessons.longest.still, longestStill)
    }
    if (lessons.firedAt && isPastFiring(lessons.firedAt)) Object.assign(lessons, { fired: 0, firedAt: undefined })
    watch.alarm("learning", now + tick, look)
    return Effect.zipRight(
      sayLimits(),
      watch.inspect([...suspects.keys()], (seen) => Effect.sync(() => seen.forEach(note)))
    )
  })
  watch.alarm("learning", watch.now() + tick, look)

  /** It runs out only on what has been seen: until then it stays ahead of the wait. */
  const learnedLimit = ({ late, since }: LateWait) => {
    const now = watch.now()
    const ranks = now - since < Duration.toMillis(lateAfter) ? [] : late()
    const watched = ranks.map((rank) => {
      const suspect = suspects.get(rank) ?? { since, askedAt: now, stillSince: now, longestStill: 0, last: undefined }
      suspects.set(rank, suspect)
      return Object.assign(suspect, { askedAt: now })
    })
    const standStill =
      lessons.steady &&
      watched.length > 0 &&
      watched.every(({ last, stillSince }) => (last?.at ?? 0) - stillSince >= limitOf("still"))
    const limit = standStill ? Math.min(limitOf("still"), limitOf("working")) : limitOf("working")
    if (now - since >= limit && ranks.length > 0) {
      reason = standStill
        ? `the stack, CPU time and I/O of ${formatRanks(ranks)} stood still, for which it allows ${basisOf("still")}`
        : `${lessons.steady ? `${formatRanks(ranks)} kept working` : "the job had not yet run steadily"}, for which it allows ${basisOf("working")}`
    }
    return Duration.millis(Math.round(limit))
  }

  return {
    learnedLimit,
    conclude: (outcome) =>
      Effect.sync(() => {
        if (reason === undefined || outcome._tag !== "Failed" || categoryOf(outcome.error) !== "hang") return outcome
        lessons.fired++
        lessons.firedAt = { step: furthestStep(watch.ranks), millis: watch.now() }
        return withNote(
          outcome,
          `The deadline is auto: ${reason}. A restart gets twice that, until it is past this place.`
        )
      })
  }
}

/** Time alone cannot tell a hang from a first evaluation, so this looks at what the late ranks are doing. */
export const learning: JobRule = Effect.suspend(() => {
  const longest = { still: 0, working: 0 }
  const lessons: Lessons = { longest, moves: 0, steady: false, fired: 0, firedAt: undefined, said: undefined }
  return perAttempt((watch) => inAttempt(watch, lessons))
})
