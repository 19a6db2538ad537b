import * as Layer from "effect/Layer"
import type { Journal } from "../../services/Journal.js"
import { makeJournal, type Options } from "./recorder.js"

export type { Options }

/** A journal that writes no files. */
export const layer = (options?: Options): Layer.Layer<Journal> => Layer.effectContext(makeJournal(options))
