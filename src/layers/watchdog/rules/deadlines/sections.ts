import * as Effect from "effect/Effect"
import { SectionTimeoutError } from "../../../../errors/worker.js"
import { perAttempt } from "../../engine/rule.js"

const keyOf = (rank: number, id: number) => `section ${rank} ${id}`

/** A declared section must end within its own timeout. */
export const sections = perAttempt((watch) => ({
  said: {
    EnterSection: ({ id, name: section, timeout }, from) =>
      Effect.sync(() => {
        if (timeout === null) return
        const since = watch.now()
        const expire = () => {
          // A rank that disconnects or exits has left its sections without saying so.
          if (from.sections === 0) return Effect.void
          const error = new SectionTimeoutError({ ranks: [from.rank], section, elapsed: watch.elapsed(since), timeout })
          return watch.fail(error, { withStacks: () => error })
        }
        watch.deadline({ key: keyOf(from.rank, id), since, limit: () => timeout, expire })
      }),
    LeaveSection: ({ id }, { rank }) => Effect.sync(() => watch.cancel(keyOf(rank, id)))
  }
}))
