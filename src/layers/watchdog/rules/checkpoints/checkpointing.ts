import { resolve } from "node:path"
import * as Effect from "effect/Effect"
import { CheckpointManagerInitializationError } from "../../../../errors/checkpoint.js"
import { CheckpointStorage } from "../../../checkpoint-store/CheckpointStorage.js"
import type { CheckpointOptions } from "../../../checkpoint-store/options.js"
import type { MakeRule, Rule, Watch } from "../../engine/rule.js"
import { makeSession } from "./folder.js"
import { resuming } from "./resuming.js"
import { saving } from "./saving.js"

const homeless = (watch: Watch): Rule => {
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
}

/** The supervisor's side of checkpoints. */
export const checkpoints = (options: CheckpointOptions = {}): MakeRule =>
  Effect.fnUntraced(function* (watch) {
    if (options.directory === undefined) return homeless(watch)
    const place = { storage: yield* CheckpointStorage, directory: resolve(options.directory) }
    const session = yield* makeSession(watch, place, options)
    const [resumes, saves] = [resuming(session), saving(session)]
    return {
      ...saves,
      said: { ...resumes.said, ...saves.said },
      conclude: (outcome) => Effect.flatMap(saves.conclude(outcome), resumes.conclude)
    } satisfies Rule
  })
