import * as Layer from "effect/Layer"
import type { Journal } from "../../services/Journal.js"
import { checkpointRows, decodeOptions, type InputsOf, type OptionsOf, watchdogRows } from "../../services/Settings.js"
import { Watchdog } from "../../services/Watchdog.js"
import { makeWatchdog } from "./watchdog.js"

export interface Options extends OptionsOf<typeof watchdogRows> {
  /** Workers that use checkpoints need a `directory`. */
  readonly checkpoints?: OptionsOf<typeof checkpointRows> | undefined
}

interface Inputs extends InputsOf<typeof watchdogRows> {
  /** Workers that use checkpoints need a `directory`. */
  readonly checkpoints?: InputsOf<typeof checkpointRows> | undefined
}

/** Matches the ranks' collectives, keeps their deadlines, and names the cause of a failure. */
export const layer = (options: Inputs = {}): Layer.Layer<Watchdog, never, Journal> =>
  Layer.effect(
    Watchdog,
    makeWatchdog(decodeOptions(watchdogRows, options), {
      checkpoints: decodeOptions(checkpointRows, options.checkpoints)
    })
  )
