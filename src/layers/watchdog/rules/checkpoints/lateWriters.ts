import { CollectiveTimeoutError } from "../../../../errors/collective.js"
import { ranksThat } from "../../../../errors/format.js"
import type { Watch } from "../../engine/rule.js"
import { watchLateRanks } from "../collectives/lateRanks.js"

interface OpenSave {
  readonly key: string
  readonly operation: string
  /** Who has yet to finish, who among them has not even begun, and who is waiting for them. */
  readonly writers: () => Record<"missing" | "absent" | "waiting", ReadonlyArray<number>>
  /** For when no late rank has begun. */
  readonly hintFor: (waiting: ReadonlyArray<number>) => string | undefined
}

/** The commonest mistake is to save under `if rank == 0` without saying that only rank 0 writes. */
export const loneWriterHint = (waiting: ReadonlyArray<number>): string | undefined =>
  waiting.length === 1 ? `to save from one rank, pass ranks=[${waiting[0]}]` : undefined

/** Names the writers that hold up a save: in warnings, and at the collective timeout. Cancel `key` to end it. */
export const watchLateWriters = (watch: Watch, { hintFor, key, operation, writers }: OpenSave): void => {
  const beganAt = watch.now()

  const lateness = () => {
    const now = watch.now()
    const { absent, missing, waiting } = writers()
    // Time in a declared section does not count, and a wait inside PyTorch is left to the rule for hangs.
    const busyAt = (rank: number) =>
      watch.ranks[rank]?.sections || watch.isBlocked(rank) ? now : (watch.ranks[rank]?.leftSectionAt ?? 0)
    const since = Math.max(
      beganAt,
      missing.reduce((oldest, rank) => Math.min(oldest, busyAt(rank)), now)
    )
    const writing = missing.filter((rank) => !absent.includes(rank))
    const facts = {
      ranks: missing.filter((rank) => busyAt(rank) <= since),
      missingRanks: missing,
      waitingRanks: waiting,
      operation: writing.length === 0 ? operation : `the end of ${operation}`,
      elapsed: watch.elapsed(beganAt),
      hint: writing.length === 0 ? hintFor(waiting) : `${ranksThat(writing, "is", "are")} still writing`
    }
    return { since, facts }
  }

  watchLateRanks(watch, { key, since: beganAt, lateness, Timeout: CollectiveTimeoutError })
}
