import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { placeIn } from "../../../errors/frames.js"
import type { JobError } from "../../../errors/job.js"
import { categoryOf, traitsOf } from "../../../errors/traits.js"
import { type Failed, type Outcome, withNote } from "../../../services/Attempt.js"
import { isCharged } from "../../../services/Rendezvous.js"
import { stepOf } from "../../checkpoint-store/format.js"
import { furthestStep } from "../engine/ranks.js"
import { type JobRule, perAttempt, type Watch } from "../engine/rule.js"
import type { Checkpointing } from "./checkpoints/checkpointing.js"

/** Where no step is known, an attempt that runs this long, without the wait that ended it, is taken to have made progress. */
const progressMillis = 5 * 60_000

const wordsOf = (error: JobError) => {
  if ("summary" in error) return error.summary
  if ("operation" in error) return error.operation
  if ("check" in error) return error.check
  return "reason" in error ? error.reason : ""
}

/** Equal for failures that differ only in their ranks, numbers, addresses and paths. */
const kindOf = ({ error, stacks }: Failed) => {
  if (error._tag === "WorkerExitedError") return `${error._tag} ${error.signal ?? error.code}`
  const isHang = categoryOf(error) === "hang"
  const stack = stacks.find(({ ranks }) => isHang && ranks.includes(error.ranks[0] ?? -1))?.stack ?? ""
  const words = `${wordsOf(error)} ${placeIn(stack) ?? stack}`
  return `${error._tag} ${words.slice(0, 500).replace(/\/\S+|\b0x[\da-f]+|\d+/gi, "#")}`
}

interface Streak {
  readonly kind: string
  readonly count: number
  /** The furthest step of its attempts. */
  readonly step: number | undefined
  /** The furthest checkpoint of its first attempt. */
  readonly saved: number
}

/** Points out a failure that keeps coming back at one place, and ends the job at `giveUpAfter`. */
export const repeats = (checkpointing: Checkpointing): JobRule =>
  Effect.suspend(() => {
    let streak: Streak | undefined

    /** The others may be a step ahead or behind by chance, so the blamed ranks count first. */
    const stepReached = (watch: Watch, blamed: ReadonlyArray<number>) => {
      const saved = checkpointing.of(watch)?.folder.latest
      const own = furthestStep(blamed.flatMap((rank) => watch.ranks[rank] ?? []))
      return own ?? furthestStep(watch.ranks) ?? (saved && stepOf(saved.name))
    }

    const conclude = (watch: Watch, outcome: Outcome): Outcome => {
      if (!isCharged(outcome)) return outcome
      const { error } = outcome
      const [kind, step] = [kindOf(outcome), stepReached(watch, error.ranks)]
      const startedAt = watch.ranks[error.ranks[0] ?? 0]?.startedAt ?? 0
      const waited = "elapsed" in error ? Duration.toMillis(error.elapsed) : 0
      const stored = checkpointing.of(watch)
      const latest = stored?.folder.latest
      const saved = Math.max(latest ? stepOf(latest.name) : -1, stored?.resumes.originStep() ?? -1)
      // Reported steps may begin anew with each epoch.
      const savedFurther = latest !== undefined && !latest.snapshot && saved > (streak?.saved ?? -1)
      const advanced =
        step === undefined
          ? watch.now() - startedAt - waited > progressMillis
          : step > (streak?.step ?? Number.NEGATIVE_INFINITY)
      const again = streak?.kind === kind && !advanced && !savedFurther
      streak = again && streak ? { ...streak, count: streak.count + 1 } : { kind, count: 1, step, saved }
      // Machines are lost for reasons of their own.
      if (traitsOf(error).node === "lost") streak = undefined
      const { giveUpAfter } = watch.settings
      const count = streak?.count ?? 0
      const where =
        streak?.step === undefined ? "with no progress seen between them" : `without getting past step ${streak.step}`
      const fact =
        count === 1 ? "This is the first such failure" : `${count} attempts in a row have failed in this way, ${where}`
      if (count >= (giveUpAfter ?? Number.POSITIVE_INFINITY))
        return withNote(
          { ...outcome, retry: "never" },
          `${fact}, so the job gives up: see --give-up-after (giveUpAfter).`
        )
      if (count < 2 || giveUpAfter !== undefined) return outcome
      return withNote(outcome, `${fact}. To end a job at such a repeating fault, see --give-up-after (giveUpAfter).`)
    }

    return perAttempt((watch) => ({ conclude: (outcome) => Effect.sync(() => conclude(watch, outcome)) }))
  })
