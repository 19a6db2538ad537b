import * as Context from "effect/Context"
import type * as Effect from "effect/Effect"
import type * as Option from "effect/Option"
import type { CheckpointReadError, CheckpointWriteError } from "../errors/checkpoint.js"
import type { CheckpointInfo } from "./protocol/checkpoint.js"
import type { Metrics } from "./protocol/lifecycle.js"

/** A committed checkpoint. `path` is a real folder, unless the job keeps its checkpoints in memory. */
export interface Checkpoint extends CheckpointInfo {
  readonly read: (name: string) => Effect.Effect<Uint8Array, CheckpointReadError>
  readonly readString: (name: string) => Effect.Effect<string, CheckpointReadError>
}

/** The empty folder of a save, which all its writers share. It has another path once it is committed. */
export interface CheckpointFolder {
  readonly path: string
  /** `name` is relative to the folder, and may have folders of its own. */
  readonly write: (name: string, content: string | Uint8Array) => Effect.Effect<void, CheckpointWriteError>
}

export interface SaveOptions {
  readonly step: number
  /** Stored with the checkpoint. Retention can keep the best checkpoints by one of them. */
  readonly metrics?: Metrics | undefined
  /** The writers: every rank, unless given. On any other rank, `save` does nothing. */
  readonly ranks?: ReadonlyArray<number> | undefined
}

/**
 * Saves and finds checkpoints, and says when to stop for one.
 *
 * @example
 * ```ts
 * import { Effect, Option } from "effect"
 * import { Checkpoints, launch } from "effect-regroup"
 *
 * const worker = Effect.gen(function* () {
 *   const checkpoints = yield* Checkpoints
 *   const latest = yield* checkpoints.latest
 *   if (Option.isSome(latest)) return yield* latest.value.readString("weight")
 *   yield* checkpoints.save({ step: 1 }, (folder) => folder.write("weight", "0.5"))
 *   return yield* Effect.fail("a crash")
 * })
 * console.log(await Effect.runPromise(launch(worker, { restart: 1 }))) // prints: [ '0.5' ]
 * ```
 */
export class Checkpoints extends Context.Tag("effect-regroup/Checkpoints")<
  Checkpoints,
  {
    /** The newest intact checkpoint. Every rank's first use in an attempt gives the same one. */
    readonly latest: Effect.Effect<Option.Option<Checkpoint>>
    /** Runs `write`, and returns once every writer has finished and the checkpoint is durable. */
    readonly save: <E, R>(
      options: SaveOptions,
      write: (folder: CheckpointFolder) => Effect.Effect<unknown, E, R>
    ) => Effect.Effect<void, E | CheckpointWriteError, R>
    /**
     * Whether to save and return, because the job is pre-empted or is to grow. Each rank's nth use gives the same
     * answer.
     */
    readonly shouldStop: Effect.Effect<boolean>
  }
>() {}
