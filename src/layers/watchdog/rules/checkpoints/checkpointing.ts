import { resolve } from "node:path"
import * as Effect from "effect/Effect"
import { CheckpointManagerInitializationError, type CheckpointWriteError } from "../../../../errors/checkpoint.js"
import { CheckpointStorage } from "../../../checkpoint-store/CheckpointStorage.js"
import type { CheckpointOptions } from "../../../checkpoint-store/settings.js"
import type { RankState } from "../../engine/ranks.js"
import { type JobRule, perAttempt, type Rule } from "../../engine/rule.js"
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

/** The supervisor's side of checkpoints. */
export const checkpointing = (options: CheckpointOptions = {}): JobRule => {
  const { directory } = options
  if (directory === undefined) return withoutFolder
  const [unanswered, cutShort] = [new WeakMap<RankState, number>(), new WeakMap<RankState, CheckpointWriteError>()]
  return Effect.succeed(
    Effect.fnUntraced(function* (watch) {
      const folder = yield* makeFolder(
        watch,
        { storage: yield* CheckpointStorage, directory: resolve(directory) },
        options
      )
      const [resumes, saves] = [resuming(folder, unanswered), saving(folder, cutShort)]
      return {
        ...saves,
        said: { ...resumes.said, ...saves.said },
        conclude: (outcome) => Effect.flatMap(saves.conclude(outcome), resumes.conclude)
      } satisfies Rule
    })
  )
}
