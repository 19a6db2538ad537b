import * as Effect from "effect/Effect"
import * as Random from "effect/Random"
import { aroundEach, type Storage, StorageError } from "../../../src/layers/checkpoint-store/storage.js"
import type { Fault, When } from "../../../src/programs/testing/inject.js"
import { between, chance, oneOf } from "../../../src/programs/testing/scenario.js"

/** What the folder's file system, or its user, does. */
export type Mishap = {
  readonly from: number
  readonly to: number
} /** The folder vanishes, and a rival starts, at `from`. Saves are bad from then on. */ & {
  readonly _tag: "Stall" | "ReadErrors" | "ReadOnly" | "Vanish" | "Rival" | "EmptySaves" | "NaNSaves"
}

/** One run of the command. Times are in milliseconds from its start. */
export interface TroubledJob {
  /** Its first attempts lose ranks. */
  readonly faults: ReadonlyArray<Fault>
  readonly diskFull: { readonly from: number; readonly to: number } | undefined
  readonly mishap?: Mishap | undefined
  readonly end: { readonly how: "kill" | "preempt"; readonly at: number } | undefined
  /** What befalls the newest checkpoint afterwards. */
  readonly damage: "truncate" | "remove" | "flip" | undefined
}

/** Jobs that follow one another in one checkpoint folder. The last has no trouble. */
export interface CheckpointScenario {
  readonly worldSize: number
  readonly steps: number
  readonly writers: ReadonlyArray<number> | undefined
  readonly keep: number | undefined
  readonly jobs: ReadonlyArray<TroubledJob>
}

/** Steps are no longer than saves, so that most faults land in one. */
export const maxStepMillis = 40
const jobMillis = 900

const drawFault = Effect.fnUntraced(function* (attempt: number, worldSize: number) {
  const target = { attempt, rank: yield* between(0, worldSize - 1) }
  const when = yield* oneOf<When>(
    { ...target, after: yield* between(0, jobMillis / 2) },
    { ...target, duringSave: yield* between(1, 3) }
  )
  return yield* oneOf<Fault>(
    { _tag: "Crash", ...when },
    { _tag: "Hang", ...when },
    { _tag: "Fail", ...when, error: new Error("an injected failure") }
  )
})

const drawJob = Effect.fnUntraced(function* (worldSize: number) {
  const from = yield* between(0, jobMillis)
  const end = { how: yield* oneOf("kill", "kill", "preempt"), at: yield* between(0, jobMillis) }
  const attempts = Array.from({ length: yield* between(0, 2) }, (_, attempt) => attempt)
  return {
    faults: yield* Effect.forEach(attempts, (attempt) => drawFault(attempt, worldSize)),
    diskFull: (yield* chance(0.3)) ? { from, to: from + (yield* between(1, 200)) } : undefined,
    end: (yield* chance(0.8)) ? end : undefined,
    damage: (yield* chance(0.3)) ? yield* oneOf("truncate", "remove", "flip") : undefined
  } satisfies TroubledJob
})

const withMishap = Effect.fnUntraced(function* (job: TroubledJob): Effect.fn.Return<TroubledJob> {
  if (yield* chance(0.4)) return job
  const _tag = yield* oneOf("Stall", "Stall", "ReadErrors", "ReadOnly", "Vanish", "Rival", "EmptySaves", "NaNSaves")
  const from = yield* between(0, yield* oneOf(50, jobMillis))
  // Only a stop or a kill ends a job whose disk never answers again.
  const longest = yield* oneOf(100, 5000, _tag === "Stall" && job.end !== undefined ? 3_000_000 : 5000)
  const mishap = { _tag, from, to: from + (yield* between(1, longest)) }
  const alone = _tag === "Rival" || (yield* chance(0.5))
  return {
    ...job,
    mishap,
    ...(alone && { faults: [], diskFull: undefined }),
    ...(_tag === "Rival" && { end: undefined })
  }
})

export const drawCheckpointScenario: Effect.Effect<CheckpointScenario> = Effect.gen(function* () {
  const worldSize = yield* between(1, 4)
  const troubled = yield* Effect.replicateEffect(Effect.flatMap(drawJob(worldSize), withMishap), yield* between(1, 3))
  return {
    worldSize,
    steps: yield* between(6, 14),
    writers: (yield* chance(0.3)) ? [worldSize - 1] : undefined,
    keep: yield* oneOf(undefined, 1, 2),
    jobs: [...troubled, { faults: [], diskFull: undefined, end: undefined, damage: undefined }]
  }
})

const reads = ["exists", "list", "walk", "read", "sha256"]

const withMishapOn = (disk: Storage, { _tag, from, to }: Mishap, now: () => number) =>
  aroundEach(disk, (operation, path, name) =>
    Effect.suspend(() => {
      if (now() < from || now() >= to) return operation
      // A rank that is stuck in a write of its own is rightly blamed.
      const byRank = /save-\d+(\/\d+)?$/.test(path) && (name === "write" || name === "makeFolder")
      if (_tag === "Stall" && !byRank) return Effect.delay(operation, to - now())
      if (_tag === "ReadErrors" && reads.includes(name)) return new StorageError({ message: "ESTALE", passing: true })
      if (_tag === "ReadOnly" && !reads.includes(name)) return new StorageError({ message: "EROFS" })
      return operation
    })
  )

/** A disk on which every operation takes time. Once the job is killed, nothing more of it reaches the disk. */
export const troubledStorage = (
  healthy: Storage,
  { diskFull, end, mishap }: TroubledJob,
  now: () => number
): Storage => {
  const disk = mishap === undefined ? healthy : withMishapOn(healthy, mishap, now)
  const slow = <A>(operation: Effect.Effect<A, StorageError>) =>
    Effect.flatMap(Random.nextIntBetween(1, 5), Effect.sleep).pipe(
      Effect.zipRight(
        Effect.suspend(() =>
          end?.how === "kill" && now() >= end.at ? new StorageError({ message: "killed" }) : operation
        )
      )
    )
  const needsRoom = (whole: Effect.Effect<void, StorageError>, part: typeof whole = Effect.void) =>
    slow(
      Effect.suspend(() =>
        diskFull !== undefined && diskFull.from <= now() && now() < diskFull.to
          ? Effect.zipRight(part, new StorageError({ message: "ENOSPC: no space left on device" }))
          : whole
      )
    )
  return {
    exists: (path) => slow(disk.exists(path)),
    list: (folder) => slow(disk.list(folder)),
    walk: (folder) => slow(disk.walk(folder)),
    read: (file) => slow(disk.read(file)),
    sha256: (file) => slow(disk.sha256(file)),
    write: (file, content) => needsRoom(disk.write(file, content), disk.write(file, content.slice(0, 5))),
    append: (file, text) => needsRoom(disk.append(file, text), disk.append(file, text.slice(0, 5))),
    makeFolder: (folder) => needsRoom(disk.makeFolder(folder)),
    sync: (path) => needsRoom(disk.sync(path)),
    rename: (from, to) => slow(disk.rename(from, to)),
    remove: (path) => slow(disk.remove(path))
  }
}
