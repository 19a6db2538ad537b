/** The mark that a diverged attempt leaves. It is on disk because another node, or another job, may resume. */
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import * as Option from "effect/Option"
import type { Place } from "./catalog.js"
import * as Format from "./format.js"
import { replaceDurably, type StorageError } from "./storage.js"

export type Divergence = Omit<typeof Format.Divergence.Type, "version">

/** `loss`, `train_loss`, `eval/loss` and the like. */
export const isLoss = (name: string): boolean => /(^|[^a-z])loss$/i.test(name)

const fileIn = ({ directory }: Place) => `${directory}/${Format.divergenceFile}`

export const markDivergence = ({ directory, storage }: Place, mark: Divergence): Effect.Effect<void, StorageError> => {
  const text = Format.printLine(Format.Divergence, { version: Format.formatVersion, ...mark })
  return Effect.zipRight(storage.makeFolder(directory), replaceDurably(storage, directory, Format.divergenceFile, text))
}

/** If the mark is unreadable, the job diverges once more and makes another. */
export const readDivergence = (place: Place): Effect.Effect<Divergence | undefined, StorageError> =>
  Effect.map(place.storage.read(fileIn(place)), (found) =>
    Option.getOrUndefined(Option.flatMap(found, (bytes) => Either.getRight(Format.parseFile(Format.Divergence, bytes))))
  )

export const clearDivergence = (place: Place): Effect.Effect<void, StorageError> => place.storage.remove(fileIn(place))

export const isSpoilt = ({ attempt, metrics, step }: Format.Manifest, mark: Divergence): boolean =>
  (step >= mark.step && attempt <= mark.attempt) ||
  Object.entries(metrics).some(([name, value]) => isLoss(name) && !Number.isFinite(value))
