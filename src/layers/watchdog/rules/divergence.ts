import { basename } from "node:path"
import * as Effect from "effect/Effect"
import { lossCheck } from "../../../errors/traits.js"
import { WorkerHealthCheckFailedError } from "../../../errors/worker.js"
import { type Failed, type Outcome, withNote } from "../../../services/Attempt.js"
import { isLoss, markDivergence } from "../../checkpoint-store/divergence.js"
import { stepOf } from "../../checkpoint-store/format.js"
import type { RankState } from "../engine/ranks.js"
import { type JobRule, perAttempt, type Rule, type Watch } from "../engine/rule.js"
import type { Checkpointing } from "./checkpoints/checkpointing.js"

/** Mixed precision skips a step now and then. A loss has diverged after so many reports, or two so many steps apart. */
const proof = { reports: 3, steps: 10 }

/** The second rollback goes one checkpoint further back than the first. */
const mostRollbacks = 2

/** Workers choose the names, and each is remembered for each rank. */
const maxStreaksPerRank = 16

/** Reports in a row of one rank's loss, none of them finite. */
interface Streak {
  readonly from: RankState
  readonly name: string
  readonly value: number
  readonly firstStep: number | undefined
  /** The step of the last checkpoint before the first of them. */
  readonly saved: number | undefined
  /** The last step at which the weights were seen to be sound. */
  readonly soundStep: number | undefined
  lastStep: number | undefined
  count: number
}

interface Rollbacks {
  count: number
  /** How far the job had come. Once it is further, a divergence is a new one. */
  step: number
}

interface Past {
  readonly rollbacks: Rollbacks
  /** The newest checkpoint after which a finite loss was reported. */
  vouchedFor: string | undefined
}

/** A gradient's norm can go before the loss does. Other metrics may be NaN all along, in a healthy job. */
const isVital = (name: string) => isLoss(name) || /grad/i.test(name)

const describe = ({ firstStep, from, name, value }: Streak, verb: string) =>
  `the ${name.slice(0, 100)} of rank ${from.rank} ${verb} ${value}${firstStep === undefined ? "" : ` ${verb === "is" ? "at" : "since"} step ${firstStep}`}`

const inAttempt = (watch: Watch, stored: ReturnType<Checkpointing["of"]>, past: Past): Rule => {
  const { rollbacks } = past
  const { number: attempt } = watch.attempt
  const { onNan } = watch.settings
  const streaks = new Map<string, Streak>()
  /** The last step with a loss at which all that is vital was finite. */
  const soundSteps = new WeakMap<RankState, number>()
  let warned = false
  let diverged: Streak | undefined
  /** The names of the checkpoints that the attempt may have resumed from, by step. */
  const known = new Map<number | undefined, string>()
  let succeeded = false

  // Retention goes by a checkpoint's own metrics, and many have none. Reports may be rare, so a rollback plans ahead.
  if (stored !== undefined) {
    const { spared } = stored.folder
    const isNeeded = () => streaks.size > 0 || (onNan === "rollback" && !succeeded)
    stored.folder.spared = () => spared() ?? (isNeeded() ? past.vouchedFor : undefined)
  }

  const vouch = () => {
    past.vouchedFor = stored?.folder.latest?.name ?? known.get(stored?.resumes.originStep()) ?? past.vouchedFor
  }

  /** The first step in doubt, where checkpoints are not numbered as the reports are, but by epoch, say. */
  const firstInOwnNumbers = (first: number) => {
    const { latest } = stored?.folder ?? {}
    if (latest === undefined || latest.snapshot || latest.name === past.vouchedFor) return first
    if (stepOf(latest.name) >= first - 1) return first
    return Math.min(stepOf(latest.name), stepOf(past.vouchedFor ?? latest.name) + 1)
  }

  const errorOf = (streak: Streak) => {
    const { host, rank } = streak.from
    return new WorkerHealthCheckFailedError({
      ranks: [rank],
      host,
      check: lossCheck,
      failure: describe(streak, "has been")
    })
  }

  const recordDivergence = (streak: Streak) => {
    diverged = streak
    return watch.record({
      _tag: "LossDiverged",
      attempt,
      rank: streak.from.rank,
      summary: describe(streak, "has been")
    })
  }

  const notFinite = Effect.fnUntraced(function* (key: string, streak: Streak, step: number | undefined) {
    if (streaks.size < maxStreaksPerRank * watch.ranks.length) streaks.set(key, streak)
    Object.assign(streak, { count: streak.count + 1, lastStep: step })
    if (!warned) {
      warned = true
      const advice = onNan === "warn" ? ". To end the job or roll it back if this lasts, see --on-nan (onNan)" : ""
      yield* watch.warn("loss", `${describe(streak, "is")}${advice}`, { ranks: [streak.from.rank] })
    }
    const isProven = streak.count >= proof.reports || (step ?? 0) - (streak.firstStep ?? step ?? 0) >= proof.steps
    if (diverged !== undefined || !isProven) return
    yield* recordDivergence(streak)
    if (onNan !== "warn") yield* watch.fail(errorOf(streak))
  })

  const finite = (key: string) => {
    if (!streaks.delete(key) || diverged === undefined || streaks.size > 0) return Effect.void
    diverged = undefined
    return watch.record({ _tag: "LossRecovered", attempt })
  }

  const rollBack = Effect.fnUntraced(function* (outcome: Failed, { firstStep, lastStep, saved, soundStep }: Streak) {
    const origin = stored?.resumes.originStep()
    // Reports may be far apart, and all that was saved between two is in doubt.
    const sound = firstStep === undefined ? saved : (soundStep ?? origin)
    const first = Math.min(firstStep ?? Number.POSITIVE_INFINITY, (sound ?? -1) + 1)
    rollbacks.count = first <= rollbacks.step ? rollbacks.count + 1 : 1
    rollbacks.step = Math.max(rollbacks.step, lastStep ?? first)
    if (rollbacks.count > mostRollbacks)
      return withNote(
        { ...outcome, retry: "never" },
        `It has diverged here again after ${mostRollbacks} rollbacks, so the job gives up.`
      )
    if (stored === undefined || (saved ?? stored.folder.latest ?? stored.folder.snapshots) === undefined)
      return withNote(
        outcome,
        "Regroup holds no checkpoint of this job, so a restart goes on from whatever the script loads."
      )
    // The weights may have been spoilt some steps before the loss showed it.
    const step = Math.min(first, firstInOwnNumbers(first), (rollbacks.count > 1 ? origin : undefined) ?? first)
    return yield* markDivergence(stored.folder.place, { step, attempt }).pipe(
      Effect.interruptible,
      Effect.timeout("10 seconds"),
      Effect.match({
        onSuccess: () =>
          withNote(outcome, `When it starts again, the job goes back to before step ${step}: see --on-nan (onNan).`),
        onFailure: ({ message }) =>
          withNote({ ...outcome, retry: "never" }, `The job cannot be rolled back: ${message}.`)
      })
    )
  })

  const conclude = Effect.fnUntraced(function* (outcome: Outcome) {
    const [open] = streaks.values()
    const streak = diverged ?? open
    succeeded = outcome._tag === "Succeeded"
    if (streak === undefined) return outcome
    const isProven = diverged !== undefined
    if (!isProven) yield* recordDivergence(streak)
    // Reports may be rare, and a job that ends on two bad ones has not done its work.
    const endsBadly = outcome._tag === "Succeeded" && streak.count > 1
    if (onNan === "warn" || !(endsBadly || (isProven && outcome._tag === "Failed"))) return outcome
    const failed: Failed =
      outcome._tag === "Failed"
        ? outcome
        : { _tag: "Failed", error: errorOf(streak), casualties: [], retry: "policy", stacks: [], notes: [] }
    if (onNan === "rollback") return yield* rollBack(failed, streak)
    return withNote({ ...failed, retry: "never" }, "The job ends for this: see --on-nan (onNan).")
  })

  return {
    said: {
      Report: ({ metrics, step }, from) => {
        const isSound = Object.entries(metrics).every(([name, value]) => Number.isFinite(value) || !isVital(name))
        if (isSound && Object.keys(metrics).some(isLoss)) {
          if (step !== undefined) soundSteps.set(from, step)
          if (streaks.size === 0) vouch()
        }
        if (isSound && streaks.size === 0) return Effect.void
        const hear = ([name, value]: [string, number]) => {
          const key = `${from.rank} ${name}`
          if (Number.isFinite(value)) return finite(key)
          const latest = stored?.folder.latest
          const saved = latest ? stored.folder.infoOf(latest).step : stored?.resumes.originStep()
          const steps = { firstStep: step, lastStep: step, saved, soundStep: soundSteps.get(from) }
          return notFinite(key, streaks.get(key) ?? { from, name, value, ...steps, count: 0 }, step)
        }
        return Effect.forEach(
          Object.entries(metrics).filter(([name]) => isLoss(name)),
          hear,
          { discard: true }
        )
      }
    },
    on: { CheckpointKnown: ({ path, step }) => Effect.sync(() => void known.set(step, basename(path))) },
    conclude
  }
}

/** Warns of a reported loss that is not finite, and acts on one that stays so. */
export const divergence = (checkpointing: Checkpointing): JobRule =>
  Effect.suspend(() => {
    const past: Past = { rollbacks: { count: 0, step: Number.NEGATIVE_INFINITY }, vouchedFor: undefined }
    return perAttempt((watch) => inAttempt(watch, checkpointing.of(watch), past))
  })
