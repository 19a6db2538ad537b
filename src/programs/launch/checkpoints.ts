import * as Effect from "effect/Effect"
import { WorkerGroupStartupFailedError } from "../../errors/worker.js"
import { CheckpointStorage } from "../../layers/checkpoint-store/CheckpointStorage.js"
import { makeMemoryStorage } from "../../layers/checkpoint-store/memoryStorage.js"
import type { CheckpointOptions } from "../../layers/checkpoint-store/options.js"
import type { Storage } from "../../layers/checkpoint-store/storage.js"

/** Without a directory, fibers that are the whole job keep their checkpoints in memory, for as long as it lasts. */
export const readCheckpoints = (
  given: CheckpointOptions | undefined,
  oneProcess: boolean
): Effect.Effect<
  { readonly checkpoints: CheckpointOptions; readonly storage: Storage },
  WorkerGroupStartupFailedError
> =>
  Effect.gen(function* () {
    const checkpoints = given ?? {}
    for (const option of ["keep", "rollbackAfter"] as const) {
      const count = checkpoints[option] ?? 1
      if (count >= 1 && count === Math.trunc(count)) continue
      const cause = `checkpoints.${option} must be a whole number of 1 or more, not ${count}`
      return yield* new WorkerGroupStartupFailedError({ ranks: [], cause })
    }
    return oneProcess && checkpoints.directory === undefined
      ? { checkpoints: { ...checkpoints, directory: "/(memory)" }, storage: makeMemoryStorage() }
      : { checkpoints, storage: yield* CheckpointStorage }
  })
