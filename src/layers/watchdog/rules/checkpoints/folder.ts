import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Either from "effect/Either"
import type * as Scope from "effect/Scope"
import type { CheckpointManagerInitializationError, CheckpointWriteError } from "../../../../errors/checkpoint.js"
import type { Outcome } from "../../../../services/Attempt.js"
import type { CheckpointInfo } from "../../../../services/protocol/checkpoint.js"
import { inaccessible, type Place, unusable, vanished } from "../../../checkpoint-store/catalog.js"
import { type Entry, isName, type Manifest, stepOf } from "../../../checkpoint-store/format.js"
import type { CheckpointOptions } from "../../../checkpoint-store/settings.js"
import type { StorageError } from "../../../checkpoint-store/storage.js"
import { openWriter, type Writer, workFolder } from "../../../checkpoint-store/writer.js"
import { type Agent, type Claimant, describeAgent } from "../../../platform/claims.js"
import type { Watch } from "../../engine/rule.js"
import { type Stalls, watchStalls } from "./stalls.js"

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
  readonly committing: Stalls["committing"]
  /** For an operation on the folder that does not go through `place`. */
  readonly watching: Stalls["watching"]
  /** Commits a staged save that began at `beganAt`, and tells the job. */
  readonly commit: (
    writer: Writer,
    staged: string,
    about: Pick<Manifest, "step" | "metrics" | "snapshot" | "worldSize">,
    beganAt: number
  ) => ReturnType<Writer["commit"]>
  /** The next `writer` reads the folder anew. */
  readonly forgetWriter: () => void
  /** A live agent of another job that saves here. */
  readonly rival: Effect.Effect<Agent | undefined>
  /** Notes that the job has committed this checkpoint or resumed from it, on every node. */
  readonly reached: (entry: Entry) => Effect.Effect<void>
  outcome: Outcome | undefined
  /** Why each checkpoint that was skipped is damaged, by name. */
  readonly damaged: Map<string, string>
  /** The last commit of this attempt. */
  latest: Entry | undefined
  /** Set once the ranks resume through snapshots. It has `advanced` once one is newer than where they began. */
  snapshots: { advanced: boolean } | undefined
  /** The ranks that have taken part in a commit. */
  readonly committers: Set<number>
  /** A checkpoint that retention must leave for now. */
  spared: () => string | undefined
  lastFailure: CheckpointWriteError | undefined
  openSaves: number
  readonly infoOf: (entry: Entry) => CheckpointInfo
  readonly warn: (message: string) => Effect.Effect<void>
}

/** How long an attempt's end waits for its work folder to be deleted. What is left, the next writer deletes. */
const tidyingLimits = { minimum: "1 second", maximum: "1 minute" } as const

export const refusingRivals = (place: Place, claim: Claimant<StorageError>["claim"]) => {
  const refuse = (rival: Agent) =>
    unusable(
      place,
      `another job is saving there (${describeAgent(rival)})`,
      "Stop it, or give each job a --checkpoint-dir of its own."
    )
  return Effect.flatMap(claim, (claimed) => Effect.asVoid(Either.mapLeft(claimed, refuse)))
}

export const makeFolder = (
  watch: Watch,
  unwatched: Place,
  options: CheckpointOptions,
  claimant: Claimant<StorageError> | undefined
): Effect.Effect<Folder, never, Scope.Scope> =>
  Effect.gen(function* () {
    const { attempt } = watch
    const { committing, storage, watching } = watchStalls(watch, unwatched.storage)
    const place = { ...unwatched, storage }
    const work = workFolder(place)
    const local = new Set(attempt.ranks)
    const exclusive = (yield* Effect.makeSemaphore(1)).withPermits(1)
    const damaged = new Map<string, string>()
    let writer: Writer | undefined
    let touched = false
    let reachedStep: number | undefined

    const warn = (message: string) => watch.warn("checkpoint", message)

    const watched = <A>(effect: Effect.Effect<A, StorageError>) => watching(effect, place.directory)
    const claim = claimant && refusingRivals(place, watched(claimant.claim))

    const open = Effect.gen(function* () {
      // A new folder in its place would lack the stored ranking, and part the run's checkpoints in two.
      if (writer === undefined && reachedStep !== undefined && !(yield* storage.list(place.directory)).some(isName))
        return yield* vanished(place, reachedStep)
      touched = true
      const given = { damaged, claim, confirm: attempt.confirm, onTrouble: warn, spared: () => folder.spared() }
      writer ??= yield* openWriter(place, work, { ...options, ...given })
      return writer
    })

    const makeWitness = Effect.suspend(() => {
      if (local.size === attempt.worldSize) return Effect.void
      touched = true
      return Effect.mapError(place.storage.makeFolder(work), inaccessible(place))
    })

    const folder: Folder = {
      ...{ watch, place, options, work, exclusive, damaged, warn, makeWitness, committing, watching },
      commit: Effect.fnUntraced(function* (to, staged, about, beganAt) {
        const committed = yield* to.commit(staged, { attempt: attempt.number, worldSize: attempt.worldSize, ...about })
        const { bytes, entry } = committed
        folder.latest = entry
        yield* folder.reached(entry)
        const millis = Math.round(watch.now() - beganAt)
        const event = { attempt: attempt.number, ...folder.infoOf(entry), bytes, millis }
        yield* watch.record({ _tag: "CheckpointCommitted", ...event })
        return committed
      }),
      forgetWriter: () => {
        writer = undefined
        folder.latest = undefined
      },
      snapshots: undefined,
      rival: Effect.match(claimant ? watched(claimant.rivals) : Effect.succeed([]), {
        onFailure: () => undefined,
        onSuccess: ([first]) => first
      }),
      reached: (entry) => {
        const { path, step } = folder.infoOf(entry)
        reachedStep = step
        return watch.send(
          attempt.nodes.map(({ firstRank }) => firstRank),
          { _tag: "CheckpointReached", path, step }
        )
      },
      outcome: undefined,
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
    yield* Effect.addFinalizer(() => {
      if (!touched || folder.openSaves > 0) return Effect.void
      const ending = folder.outcome?._tag
      const settle =
        writer !== undefined && (ending === "Succeeded" || ending === "Interrupted") ? writer.settle : Effect.void
      const limit =
        ending === "Succeeded" ? Duration.clamp(watch.settings.shutdownTimeout, tidyingLimits) : tidyingLimits.minimum
      return Effect.zipRight(settle, storage.remove(work)).pipe(
        Effect.interruptible,
        Effect.timeout(limit),
        Effect.ignore
      )
    })
    return folder
  })

/** Runs `work`, for which a rank waits, in the background. A folder that cannot be used ends the job, whatever the worker would have done about it. */
export const backgroundOrEnd = <A>(
  { watch }: Folder,
  work: Effect.Effect<A, CheckpointManagerInitializationError>,
  then: (result: A) => Effect.Effect<void>
): Effect.Effect<void> =>
  watch.background(
    watch.holdingUp(Effect.either(work)),
    Either.match({ onLeft: (error) => watch.fail(error, { retry: "never" }), onRight: then })
  )
