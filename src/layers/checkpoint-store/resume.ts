import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import type { CheckpointManagerInitializationError } from "../../errors/checkpoint.js"
import { inaccessible, type Place, readCatalog, startAfresh, unusable, verify } from "./catalog.js"
import { clearDivergence, isSpoilt, readDivergence } from "./divergence.js"
import * as Format from "./format.js"
import { replaceDurably, StorageError } from "./storage.js"

export interface Resumed {
  readonly entry: Format.Entry
  readonly manifest: Format.Manifest
  /** How many attempts in a row have failed from it. */
  readonly failures: number
}

export interface ResumeOptions {
  readonly rollbackAfter?: number | undefined
  /** Passes over the job's own saves. */
  readonly onlySnapshots?: boolean | undefined
  /** A `passing` reason leaves the checkpoint to retention, as if it were intact. */
  readonly onSkip: (name: string, damage: StorageError) => Effect.Effect<void>
  /** Another job saves here, so nothing is moved. */
  readonly onlyReads?: boolean | undefined
  readonly onSetAside: (name: string, failures: number, diverged?: true) => Effect.Effect<void>
}

/** The count is on disk because the next attempt may belong to another job, or be led by another node. */
export const writeStreak = (place: Place, checkpoint: string, failures: number): Effect.Effect<void, StorageError> =>
  replaceDurably(
    place.storage,
    place.directory,
    Format.streakFile,
    Format.printLine(Format.Streak, { version: Format.formatVersion, checkpoint, failures })
  )

/** An unreadable count only delays a rollback, so it starts again from none. */
const readStreak = ({ directory, storage }: Place) =>
  Effect.map(
    storage.read(`${directory}/${Format.streakFile}`),
    Option.flatMap((bytes) => Either.getRight(Format.parseFile(Format.Streak, bytes)))
  )

const moveAside = Effect.fnUntraced(function* (place: Place, name: string) {
  const { directory, storage } = place
  yield* storage.makeFolder(`${directory}/${Format.asideFolder}`)
  yield* storage.rename(`${directory}/${name}`, `${directory}/${Format.asideFolder}/${name}`)
  yield* writeStreak(place, name, 0)
})

const lastOf = (names: ReadonlyArray<string>) =>
  names.toSorted((a, b) => Format.serialOf(a) - Format.serialOf(b)).at(-1)

/** Whether one of these is intact and holds something. */
const hasContent = (place: Place, entries: ReadonlyArray<Format.Entry>) =>
  Effect.exists(entries.filter(({ empty }) => !empty).reverse(), ({ name }) =>
    Effect.map(verify(place, name, "sizes"), (it) => Either.isRight(it) && !Format.emptiness(it.right))
  )

/** The newest intact checkpoint that has not failed too often. It gives none only if the folder has none at all. */
export const resume = (
  place: Place,
  options: ResumeOptions
): Effect.Effect<Resumed | undefined, CheckpointManagerInitializationError> =>
  Effect.gen(function* () {
    const catalog = yield* readCatalog(place)
    // One whose manifest cannot be read may be of either kind.
    const entries = catalog.entries.filter(({ damaged, snapshot }) => !options.onlySnapshots || snapshot || damaged)
    const setAside = entries.length < catalog.entries.length ? [] : catalog.setAside
    const streak = Option.getOrUndefined(yield* readStreak(place))
    const damage: Array<string> = []
    const mark = options.onlyReads ? undefined : yield* readDivergence(place)
    const spoilt: Array<string> = []
    const rollbackAfter = (options.onlyReads ? undefined : options.rollbackAfter) ?? Number.POSITIVE_INFINITY
    let suspect: Resumed | undefined
    for (const [at, { name }] of [...entries.entries()].reverse()) {
      const checked = yield* verify(place, name, "hashes")
      if (Either.isLeft(checked)) {
        damage.push(`${name}: ${checked.left.message}`)
        yield* options.onSkip(name, checked.left)
        continue
      }
      if (options.onlySnapshots && !checked.right.snapshot) continue
      // Some jobs keep only a step and metrics. Among checkpoints with files, an empty one is a save that went wrong.
      if (Format.emptiness(checked.right) && (yield* hasContent(place, entries.slice(0, at)))) {
        damage.push(`${name}: it is empty`)
        yield* options.onSkip(name, new StorageError({ message: "it is empty", passing: true }))
        continue
      }
      if (mark !== undefined && isSpoilt(checked.right, mark)) {
        spoilt.push(name)
        continue
      }
      const failures = streak?.checkpoint === name ? streak.failures : 0
      const found = { entry: { name, metrics: checked.right.metrics }, manifest: checked.right, failures }
      if (failures >= rollbackAfter) {
        const before = lastOf(catalog.setAside)
        if (
          before !== undefined &&
          Format.serialOf(name) > Format.serialOf(before) &&
          Format.stepOf(name) <= Format.stepOf(before)
        ) {
          yield* writeStreak(place, name, 0)
          const reason = `a rollback from ${before} did not help: ${failures} attempts in a row have now failed from ${name}, which was saved after it`
          return yield* unusable(
            place,
            reason,
            "The fault is likely in the script or its data. Mend it, and run the job again."
          )
        }
        suspect = found
        continue
      }
      if (suspect !== undefined) {
        yield* moveAside(place, suspect.entry.name)
        yield* options.onSetAside(suspect.entry.name, suspect.failures)
      }
      for (const bad of spoilt) yield* Effect.zipRight(moveAside(place, bad), options.onSetAside(bad, 1, true))
      if (mark !== undefined) yield* clearDivergence(place)
      return found
    }
    if (mark !== undefined) yield* clearDivergence(place)
    if (mark !== undefined && spoilt.length > 0) {
      const reason = `the loss diverged, and there is none from before step ${mark.step} to roll back to`
      return yield* unusable(place, reason, `All were left in place. ${startAfresh}.`)
    }
    if (suspect !== undefined) {
      yield* writeStreak(place, suspect.entry.name, 0)
      const reason = `${suspect.failures} attempts in a row failed from ${suspect.entry.name}, and there is no earlier one to roll back to`
      return yield* unusable(place, reason, `It was left in place: run the job again to retry it. ${startAfresh}.`)
    }
    if (damage.length + setAside.length === 0) return undefined
    const faults = [...damage, ...setAside.map((name) => `${name}: it is in ${Format.asideFolder}/`)]
    const more = faults.length > 3 ? `; and ${faults.length - 3} more` : ""
    const reason = `none is intact (${faults.slice(0, 3).join("; ")}${more})`
    return yield* unusable(place, reason, `Nothing was deleted: restore one and run the job again. ${startAfresh}.`)
  }).pipe(Effect.catchTag("StorageError", inaccessible(place)), Effect.withSpan("Checkpoints.resume"))
