import { resolve } from "node:path"
import * as Effect from "effect/Effect"
import * as Scope from "effect/Scope"
import { CheckpointManagerInitializationError, type CheckpointWriteError } from "../../../../errors/checkpoint.js"
import { CheckpointStorage } from "../../../checkpoint-store/CheckpointStorage.js"
import { claimFiles } from "../../../checkpoint-store/claim.js"
import { memoryFolder } from "../../../checkpoint-store/memoryStorage.js"
import type { FolderOptions } from "../../../checkpoint-store/settings.js"
import { type StorageError, withRetries } from "../../../checkpoint-store/storage.js"
import { type Claimant, makeClaimant } from "../../../platform/claims.js"
import type { RankState } from "../../engine/ranks.js"
import { type MakeRule, perAttempt, type Rule } from "../../engine/rule.js"
import { makeFolder } from "./folder.js"
import { resuming } from "./resuming.js"
import { saving } from "./saving.js"

const withoutFolder = perAttempt((watch) => {
  const refuse = () =>
    watch.fail(
      new CheckpointManagerInitializationError({
        ranks: [],
        directory: "this job",
        reason: "it has no folder for them",
        remedy: "Give one in the option checkpoints: { directory }."
      }),
      { retry: "never" }
    )
  return { said: { FindCheckpoint: refuse, BeginSave: refuse } }
})

/** The supervisor's side of checkpoints. The job's claim on the folder lasts until the scope closes. */
export const checkpointing = (options: FolderOptions = {}): Effect.Effect<MakeRule, never, Scope.Scope> =>
  Effect.gen(function* () {
    if (options.directory === undefined) return yield* withoutFolder
    const directory = resolve(options.directory)
    const job = yield* Effect.scope
    const [unanswered, cutShort] = [new WeakMap<RankState, number>(), new WeakMap<RankState, CheckpointWriteError>()]
    let claimant: Claimant<StorageError> | undefined
    return Effect.fnUntraced(function* (watch) {
      const { confirm, runId } = watch.attempt
      const place = { storage: withRetries(yield* CheckpointStorage), directory }
      // No other job can see a folder in memory.
      if (directory !== memoryFolder) {
        claimant ??= yield* Scope.extend(makeClaimant(claimFiles(place), options.job ?? (confirm && runId)), job)
      }
      const folder = yield* makeFolder(watch, place, options, claimant)
      const [resumes, saves] = [resuming(folder, unanswered), saving(folder, cutShort)]
      return {
        ...saves,
        said: { ...resumes.said, ...saves.said },
        on: { ...resumes.on, ...saves.on },
        conclude: (outcome) => {
          folder.outcome = outcome
          return Effect.flatMap(saves.conclude(outcome), resumes.conclude)
        }
      } satisfies Rule
    })
  })
