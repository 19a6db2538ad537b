import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { check, type Place } from "./catalog.js"
import type { Entry } from "./format.js"
import { bestFirst, gradeOf, newestFirst, type Retention, surplusOf } from "./retention.js"

/** So many of the newest that remain are checked, and the best, so that a commit's cost has a bound. */
const checkedAtMost = 8

interface Choice {
  readonly surplus: ReadonlyArray<string>
  /** Those that were found damaged. They no longer count, and are never deleted. */
  readonly damaged: ReadonlyArray<Entry>
}

/** Chooses what retention deletes, once it has seen that a good checkpoint will remain. */
export interface Keeper {
  /**
   * Takes a new commit. Its own check would prove nothing, since its writer may have left a file open. So where no other
   * good one would remain, the one before it is held back.
   */
  readonly add: (entry: Entry, spared: string | undefined) => Effect.Effect<Choice>
  /** Lets go of the one that was held back, if the last commit is still intact. */
  readonly settle: (spared: string | undefined) => Effect.Effect<Choice>
}

export const makeKeeper = (place: Place, retention: Retention, stored: ReadonlyArray<Entry>): Keeper => {
  const kept = new Set(stored)
  /** The hashes of a new commit are checked only once, since that reads it whole. Resuming checks the older ones. */
  const hashed = new WeakSet(stored)
  let heldBack = false

  const choose = Effect.fnUntraced(function* (fresh: Entry | undefined, spared: string | undefined) {
    const damaged: Array<Entry> = []
    for (;;) {
      const all = [...kept].sort(newestFirst)
      const surplus = new Set(surplusOf(retention, all, spared))
      if (surplus.size === 0) return { surplus: [], damaged }
      const grade = all.reduce((best, entry) => Math.min(best, gradeOf(entry)), Number.POSITIVE_INFINITY)
      const proven = all.filter((entry) => gradeOf(entry) === grade && entry !== fresh)
      const remaining = proven.filter((entry) => !surplus.has(entry))
      const best = remaining.toSorted(bestFirst(retention)).slice(0, 1)
      const relied = remaining.length > 0 ? [...best, ...remaining.slice(0, checkedAtMost)] : proven.slice(0, 1)
      for (const entry of new Set(relied)) {
        const checked = yield* Effect.either(check(place, entry.name, hashed.has(entry) ? "sizes" : "hashes"))
        hashed.add(entry)
        if (Either.isRight(checked)) continue
        kept.delete(entry)
        // One that cannot be read just now is left alone by this attempt only.
        if (checked.left._tag === "StorageError" && !checked.left.passing)
          damaged.push({ ...entry, damaged: checked.left.message })
      }
      if (kept.size < all.length) continue
      heldBack = relied.some((entry) => surplus.delete(entry))
      for (const entry of surplus) kept.delete(entry)
      return { surplus: [...surplus].map(({ name }) => name), damaged }
    }
  })

  const nothing = Effect.succeed({ surplus: [], damaged: [] })
  return {
    add: (entry, spared) =>
      retention.keep === undefined ? nothing : Effect.suspend(() => choose(kept.add(entry) && entry, spared)),
    settle: (spared) =>
      Effect.suspend(() => {
        if (!heldBack) return nothing
        heldBack = false
        return choose(undefined, spared)
      })
  }
}
