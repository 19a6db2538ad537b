import * as Layer from "effect/Layer"
import type { RunFolderError } from "../../errors/runFolder.js"
import type { Journal } from "../../services/Journal.js"
import { type Options, openRunFolder } from "./writer.js"

export type { Options }

/** Keeps the job's record in a run folder: `events/<node>.jsonl` and `result.json`. */
export const layer = (options: Options): Layer.Layer<Journal, RunFolderError> =>
  Layer.scopedContext(openRunFolder(options))
