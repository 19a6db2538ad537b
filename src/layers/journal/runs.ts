import { existsSync, statSync } from "node:fs"
import { dirname, join } from "node:path"
import * as Effect from "effect/Effect"
import type { RunFolderError } from "../../errors/runFolder.js"
import { namesIn, unlessMissing } from "../platform/files.js"
import { liveAgents } from "./agents.js"
import { reading, refusal } from "./runFolder.js"

/** Where runs go unless a folder is named. */
export const defaultRunsFolder = ".regroup"

const isRun = (folder: string) => existsSync(join(folder, "result.json")) || namesIn(join(folder, "events")).length > 0

const changedAt = (run: string) => (unlessMissing(() => statSync(join(run, "result.json"))) ?? statSync(run)).mtimeMs

const runsIn = (folder: string) =>
  namesIn(folder)
    .map((name) => join(folder, name))
    .filter(isRun)
    .map((run) => ({ run, at: changedAt(run) }))
    .sort((a, b) => b.at - a.at)
    .map(({ run }) => run)

/** The run that was named, or those inside the folder, the newest first. */
export const listRuns = (path: string): Effect.Effect<ReadonlyArray<string>, RunFolderError> =>
  reading(path, () => {
    if (path.endsWith("result.json") && existsSync(path)) return [dirname(path)]
    return isRun(path) ? [path] : runsIn(path)
  })

/**
 * The run that a user means: the folder that was named, or the newest run inside it, or the newest under `.regroup`.
 * With `live`, only a run whose supervisor is alive will do.
 */
export const findRun = Effect.fnUntraced(function* (
  named: string | undefined,
  options: { readonly live?: boolean } = {}
): Effect.fn.Return<string, RunFolderError> {
  const path = named ?? defaultRunsFolder
  const runs = yield* listRuns(path)
  for (const run of runs) if (!options.live || (yield* liveAgents(run)).length > 0) return run
  if (runs.length > 0) return yield* refusal(path, "no job is running there.")
  if (named === undefined) return yield* refusal(path, "no run was found there. Name the run's folder.")
  return yield* refusal(
    path,
    existsSync(path) ? "is not a run folder: it has no result.json and no events/." : "no such folder."
  )
})
