import type * as Duration from "effect/Duration"
import {
  type BroadcastCollectiveTimeoutError,
  type CollectiveTimeoutError,
  describeLateness,
  type Lateness
} from "../../../../errors/collective.js"
import { shareStacks } from "../../engine/ranks.js"
import type { Watch } from "../../engine/rule.js"

interface OpenOperation {
  readonly key: string
  /** When the first rank began to wait. */
  readonly since: number
  /** Who holds the operation up, and since when they have made no progress. */
  readonly lateness: () => {
    readonly since: number
    readonly facts: Lateness & { readonly ranks: ReadonlyArray<number>; readonly elapsed: Duration.Duration }
  }
  readonly Timeout: typeof CollectiveTimeoutError | typeof BroadcastCollectiveTimeoutError
}

/** Keeps the collective timeout on an operation that the supervisor serves. Cancel `key` when it is over. */
export const watchLateRanks = (watch: Watch, { key, lateness, since, Timeout }: OpenOperation): void =>
  watch.deadline({
    key,
    since,
    movedAt: () => lateness().since,
    limit: () =>
      watch.limitFor(watch.settings.collectiveTimeout, () => {
        const { facts, since } = lateness()
        return { since, late: () => facts.ranks }
      }),
    warn: () => {
      const { facts } = lateness()
      const { ranks } = facts
      return watch.inspect(ranks, (seen) =>
        watch.warn("hang", describeLateness(facts), { ranks, stacks: shareStacks(seen) })
      )
    },
    expire: (timeout) => {
      const error = new Timeout({ ...lateness().facts, timeout })
      return watch.fail(error, { withStacks: () => error })
    }
  })
