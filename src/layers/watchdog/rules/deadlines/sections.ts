import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import { SectionTimeoutError } from "../../../../errors/worker.js"
import type { RankState } from "../../engine/ranks.js"
import { withMemory } from "../../engine/rule.js"

interface Section {
  readonly section: string
  readonly since: number
  readonly timeout: Duration.Duration
}

const keyOf = ({ rank }: RankState, id: number) => `section ${rank} ${id}`

/** A declared section must end within its own timeout. */
export const sections = withMemory<Map<number, Section>>((watch, open) => {
  const keep = (from: RankState, id: number, { section, since, timeout }: Section) => {
    const expire = () => {
      // A rank that disconnects or exits has left its sections without saying so.
      if (from.sections === 0) return Effect.void
      const error = new SectionTimeoutError({ ranks: [from.rank], section, elapsed: watch.elapsed(since), timeout })
      return watch.fail(error, { withStacks: () => error })
    }
    watch.deadline({ key: keyOf(from, id), since, limit: () => timeout, expire })
  }
  for (const rank of watch.ranks) for (const [id, section] of open.get(rank) ?? []) keep(rank, id, section)

  return {
    said: {
      EnterSection: ({ id, name, timeout }, from) =>
        Effect.sync(() => {
          if (timeout === null) return
          const section = { section: name, since: watch.now(), timeout }
          open.set(from, (open.get(from) ?? new Map<number, Section>()).set(id, section))
          keep(from, id, section)
        }),
      LeaveSection: ({ id }, from) =>
        Effect.sync(() => {
          open.get(from)?.delete(id)
          watch.cancel(keyOf(from, id))
        })
    }
  }
})
