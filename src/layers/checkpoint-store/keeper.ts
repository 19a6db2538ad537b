import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import { check, type Place } from "./catalog.js"
import type { Entry } from "./format.js"
import { bestFirst, type Retention, type Standing, shelfOf, standingOf, surplusOn } from "./retention.js"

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
  /** Both orders are kept up, so that a commit need not sort all that is stored. */
  let { best, newest } = shelfOf(retention, stored)
  /** The hashes of a new commit are checked only once, since that reads it whole. Resuming checks the older ones. */
  const hashed = new WeakSet(stored)
  let heldBack = false

  const shelve = (entry: Entry) => {
    const added = standingOf(retention, entry)
    best = best.toSpliced(best.findLastIndex((other) => bestFirst(other, added) < 0) + 1, 0, added)
    newest = [added, ...newest]
    return entry
  }

  const drop = (gone: ReadonlySet<Entry>) => {
    const stays = ({ entry }: Standing) => !gone.has(entry)
    best = best.filter(stays)
    newest = newest.filter(stays)
  }

  const choose = Effect.fnUntraced(function* (fresh: Entry | undefined, spared: string | undefined) {
    const damaged: Array<Entry> = []
    for (;;) {
      const surplus = new Set(surplusOn({ best, newest }, retention.keep, spared))
      if (surplus.size === 0) return { surplus: [], damaged }
      const isProven = ({ entry, grade }: Standing) => grade === best[0]?.grade && entry !== fresh
      const remains = (one: Standing) => isProven(one) && !surplus.has(one.entry)
      const leader = best.find(remains)
      const relied = (
        leader ? [leader, ...newest.filter(remains).slice(0, checkedAtMost)] : newest.filter(isProven).slice(0, 1)
      ).map(({ entry }) => entry)
      const failed = new Set<Entry>()
      for (const entry of new Set(relied)) {
        const checked = yield* Effect.either(check(place, entry.name, hashed.has(entry) ? "sizes" : "hashes"))
        hashed.add(entry)
        if (Either.isRight(checked)) continue
        failed.add(entry)
        // One that cannot be read just now is left alone by this attempt only.
        if (checked.left._tag === "StorageError" && !checked.left.passing)
          damaged.push({ ...entry, damaged: checked.left.message })
      }
      if (failed.size > 0) {
        drop(failed)
        continue
      }
      heldBack = relied.some((entry) => surplus.delete(entry))
      drop(surplus)
      return { surplus: [...surplus].map(({ name }) => name), damaged }
    }
  })

  const nothing = Effect.succeed({ surplus: [], damaged: [] })
  return {
    add: (entry, spared) =>
      retention.keep === undefined ? nothing : Effect.suspend(() => choose(shelve(entry), spared)),
    settle: (spared) =>
      Effect.suspend(() => {
        if (!heldBack) return nothing
        heldBack = false
        return choose(undefined, spared)
      })
  }
}
