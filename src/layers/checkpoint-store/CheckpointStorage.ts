import * as Context from "effect/Context"
import { diskStorage } from "./diskStorage.js"
import type { Storage } from "./storage.js"

/** The file system on which the supervisor and its workers find their checkpoints. */
export class CheckpointStorage extends Context.Reference<CheckpointStorage>()("effect-regroup/CheckpointStorage", {
  defaultValue: (): Storage => diskStorage
}) {}
