import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { CollectiveTimeoutError, describeLateness } from "../../../../errors/collective.js"
import { ranksThat } from "../../../../errors/format.js"
import { shareStacks } from "../../engine/ranks.js"
import type { Watch } from "../../engine/rule.js"

export interface Wait {
  readonly key: string
  readonly operation: string
  readonly since: number
  /** Who has yet to finish, who among them has not even begun, and who is waiting for them. */
  readonly look: () => Record<"missing" | "absent" | "waiting", ReadonlyArray<number>>
}

/** The commonest slip is a save under `if rank == 0` that does not say so. */
export const loneWriterHint = (waiting: ReadonlyArray<number>): string | undefined =>
  waiting.length === 1 ? `to save from one rank, pass ranks=[${waiting[0]}]` : undefined

/** Names the writers that hold up a save: in warnings, and at the collective timeout. Cancel `key` to end it. */
export const watchLateness = (watch: Watch, wait: Wait): void => {
  const { collectiveTimeout: timeout, hangWarn } = watch.settings
  const limit = Duration.toMillis(timeout)

  const checkAt = (from: number, warnAfter: number): void =>
    watch.alarm(
      wait.key,
      from + Math.min(limit, warnAfter),
      Effect.suspend(() => {
        const now = watch.now()
        const { absent, missing, waiting } = wait.look()
        // Time in a declared section does not count, and a wait in PyTorch is followed by the rule for those.
        const busyAt = (rank: number) =>
          watch.ranks[rank]?.sections || watch.isBlocked(rank) ? now : (watch.ranks[rank]?.leftSectionAt ?? 0)
        const since = Math.max(
          wait.since,
          missing.reduce((oldest, rank) => Math.min(oldest, busyAt(rank)), now)
        )
        const ranks = missing.filter((rank) => busyAt(rank) <= since)
        const writing = missing.filter((rank) => !absent.includes(rank))
        const facts = {
          ranks,
          missingRanks: missing,
          waitingRanks: waiting,
          operation: writing.length === 0 ? wait.operation : `the end of ${wait.operation}`,
          elapsed: Duration.millis(Math.round(now - wait.since)),
          hint: writing.length === 0 ? loneWriterHint(waiting) : `${ranksThat(writing, "is", "are")} still writing`
        }
        if (now >= since + limit) {
          const error = new CollectiveTimeoutError({ ...facts, timeout })
          return watch.fail(error, { withStacks: () => error })
        }
        if (now < since + warnAfter) return Effect.sync(() => checkAt(since, warnAfter))
        checkAt(since, 2 * Math.max(now - since, 1))
        const notice = { topic: "hang", message: describeLateness(facts), attempt: watch.attempt.number, ranks }
        return watch.inspect(ranks, (seen) =>
          watch.record({ _tag: "Notice", level: "warning", ...notice, stacks: shareStacks(seen) })
        )
      })
    )

  checkAt(wait.since, Duration.toMillis(hangWarn))
}
