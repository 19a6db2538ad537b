import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import type * as Scope from "effect/Scope"
import type { CheckpointManagerInitializationError, CheckpointWriteError } from "../../../../errors/checkpoint.js"
import type { CheckpointInfo } from "../../../../services/protocol/checkpoint.js"
import { inaccessible, type Place } from "../../../checkpoint-store/catalog.js"
import { type Entry, stepOf } from "../../../checkpoint-store/format.js"
import type { CheckpointOptions } from "../../../checkpoint-store/settings.js"
import type { StorageError } from "../../../checkpoint-store/storage.js"
import { openWriter, type Writer, workFolder } from "../../../checkpoint-store/writer.js"
import type { Watch } from "../../engine/rule.js"

/** One attempt's use of a checkpoint folder, which resuming and saving share. Nothing is touched until a rank asks. */
export interface Folder {
  readonly watch: Watch
  readonly place: Place
  readonly options: CheckpointOptions
  /** This attempt's own folder. A rank on another node must be able to see it. */
  readonly work: string
  /** Opens the writer the first time, and again after a failure. */
  readonly writer: Effect.Effect<Writer, StorageError | CheckpointManagerInitializationError>
  /** Makes `work`, if any rank is on another node. Such a rank looks for it, to prove that the nodes share the folder. */
  readonly makeWitness: Effect.Effect<void, CheckpointManagerInitializationError>
  /** The folder that the rank must be able to see, if it is on another node. */
  readonly witnessFor: (rank: number) => string | undefined
  /** One at a time: resuming, getting the writer, and freeing the space that the next save may need. */
  readonly exclusive: <A, E>(effect: Effect.Effect<A, E>) => Effect.Effect<A, E>
  /** Why each checkpoint that was skipped is damaged, by name. */
  readonly damaged: Map<string, string>
  /** The last commit of this attempt. */
  latest: Entry | undefined
  /** The ranks that have taken part in a commit. */
  readonly committers: Set<number>
  /** A checkpoint that retention must leave for now. */
  spared: () => string | undefined
  lastFailure: CheckpointWriteError | undefined
  openSaves: number
  readonly infoOf: (entry: Entry) => CheckpointInfo
  readonly warn: (message: string) => Effect.Effect<void>
}

export const makeFolder = (
  watch: Watch,
  place: Place,
  options: CheckpointOptions
): Effect.Effect<Folder, never, Scope.Scope> =>
  Effect.gen(function* () {
    const { attempt } = watch
    const work = workFolder(place)
    const local = new Set(attempt.ranks)
    const exclusive = (yield* Effect.makeSemaphore(1)).withPermits(1)
    const damaged = new Map<string, string>()
    let writer: Writer | undefined
    let touched = false

    const warn = (message: string) => watch.warn("checkpoint", message)

    const open = Effect.gen(function* () {
      touched = true
      writer ??= yield* openWriter(place, work, { ...options, damaged, confirm: attempt.confirm, onTrouble: warn })
      return writer
    })

    const makeWitness = Effect.suspend(() => {
      if (local.size === attempt.worldSize) return Effect.void
      touched = true
      return Effect.mapError(place.storage.makeFolder(work), inaccessible(place))
    })

    const folder: Folder = {
      ...{ watch, place, options, work, exclusive, damaged, warn, makeWitness },
      writer: exclusive(open),
      witnessFor: (rank) => (local.has(rank) ? undefined : work),
      latest: undefined,
      committers: new Set(),
      spared: () => undefined,
      lastFailure: undefined,
      openSaves: 0,
      infoOf: ({ metrics, name }) => ({ path: `${place.directory}/${name}`, step: stepOf(name), metrics })
    }
    // An unfinished save can be slow to delete, and the restart should not wait for that: the next writer does it.
    yield* Effect.addFinalizer(() =>
      touched && folder.openSaves === 0 ? Effect.ignore(place.storage.remove(work)) : Effect.void
    )
    return folder
  })

/** Runs `work` in the background. A folder that cannot be used ends the job, whatever the worker would have done about it. */
export const backgroundOrEnd = <A>(
  { watch }: Folder,
  work: Effect.Effect<A, CheckpointManagerInitializationError>,
  then: (result: A) => Effect.Effect<void>
): Effect.Effect<void> =>
  watch.background(
    Effect.either(work),
    Either.match({ onLeft: (error) => watch.fail(error, { retry: "never" }), onRight: then })
  )
