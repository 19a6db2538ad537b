import { resolve } from "node:path"
import * as Effect from "effect/Effect"
import * as Scope from "effect/Scope"
import { CheckpointManagerInitializationError, type CheckpointWriteError } from "../../../../errors/checkpoint.js"
import { CheckpointStorage } from "../../../checkpoint-store/CheckpointStorage.js"
import type { Place } from "../../../checkpoint-store/catalog.js"
import { claimFiles } from "../../../checkpoint-store/claim.js"
import { memoryFolder } from "../../../checkpoint-store/memoryStorage.js"
import type { FolderOptions } from "../../../checkpoint-store/settings.js"
import { type StorageError, withRetries } from "../../../checkpoint-store/storage.js"
import { type Claimant, makeClaimant } from "../../../platform/claims.js"
import type { RankState } from "../../engine/ranks.js"
import { type MakeRule, perAttempt, type Rule, type Watch } from "../../engine/rule.js"
import { type Folder, makeFolder } from "./folder.js"
import { type Resuming, resuming } from "./resuming.js"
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
  return { said: { FindCheckpoint: refuse, BeginSave: refuse, FindSnapshot: refuse } }
})

export interface Checkpointing {
  readonly rule: MakeRule
  /** What `rule` has made for this attempt. A job that has no folder has none. */
  readonly of: (watch: Watch) => { readonly folder: Folder; readonly resumes: Resuming } | undefined
  /** The folder and the job's claim on it. `runId` is what the job's nodes have in common, if there are several. */
  readonly open: (runId: string | undefined) => Effect.Effect<Opened> | undefined
}

export interface Opened {
  readonly place: Place
  readonly claimant: Claimant<StorageError> | undefined
}

/** The supervisor's side of checkpoints. The job's claim on the folder lasts until the scope closes. */
export const checkpointing = (options: FolderOptions = {}): Effect.Effect<Checkpointing, never, Scope.Scope> =>
  Effect.gen(function* () {
    if (options.directory === undefined)
      return { rule: yield* withoutFolder, of: () => undefined, open: () => undefined }
    const directory = resolve(options.directory)
    const job = yield* Effect.scope
    const [unanswered, cutShort] = [new WeakMap<RankState, number>(), new WeakMap<RankState, CheckpointWriteError>()]
    const made = new WeakMap<Watch, ReturnType<Checkpointing["of"]>>()
    let claimant: Claimant<StorageError> | undefined

    const open = Effect.fnUntraced(function* (runId: string | undefined) {
      const place = { storage: withRetries(yield* CheckpointStorage), directory }
      // No other job can see a folder in memory.
      if (directory !== memoryFolder) {
        claimant ??= yield* Scope.extend(makeClaimant(claimFiles(place), options.job ?? runId), job)
      }
      return { place, claimant }
    })

    const rule: MakeRule = Effect.fnUntraced(function* (watch) {
      const { confirm, runId } = watch.attempt
      const opened = yield* open(confirm && runId)
      const folder = yield* makeFolder(watch, opened.place, options, opened.claimant)
      const [resumes, saves] = [resuming(folder, unanswered), saving(folder, cutShort)]
      made.set(watch, { folder, resumes })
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
    return { rule, of: (watch) => made.get(watch), open }
  })
