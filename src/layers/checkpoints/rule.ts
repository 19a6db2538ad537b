import { resolve } from "node:path"
import * as Effect from "effect/Effect"
import type { MakeRule } from "../monitor/rule.js"
import type { CheckpointOptions } from "./options.js"
import { resuming } from "./resuming.js"
import { saving } from "./saving.js"
import { makeSession } from "./session.js"
import type { Storage } from "./storage.js"

/** The supervisor's side of checkpoints, for the watchdog. */
export const checkpointRule =
  (storage: Storage, options: CheckpointOptions & { readonly directory: string }): MakeRule =>
  (watch) =>
    Effect.map(makeSession(watch, { storage, directory: resolve(options.directory) }, options), (session) => {
      const [resumes, saves] = [resuming(session), saving(session)]
      return {
        ...saves,
        said: { ...resumes.said, ...saves.said },
        conclude: (outcome) => Effect.flatMap(saves.conclude(outcome), resumes.conclude)
      }
    })
