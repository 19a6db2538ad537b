import * as Layer from "effect/Layer"
import type { Journal } from "../../services/Journal.js"
import { checkpointRows, decodeOptions, type OptionsOf, watchdogRows } from "../../services/Settings.js"
import type { DurationText } from "../../services/settings/forms.js"
import { Watchdog } from "../../services/Watchdog.js"
import { makeWatchdog } from "./watchdog.js"

/** `Text` is what a duration may be besides Effect's `DurationInput`. */
export interface Options<Text = never> extends OptionsOf<typeof watchdogRows, Text> {
  /** Workers that use checkpoints need a `directory`. */
  readonly checkpoints?: OptionsOf<typeof checkpointRows> | undefined
}

/** Matches the ranks' collectives, keeps their deadlines, and names the cause of a failure. */
export const layer = (options: Options<DurationText> = {}): Layer.Layer<Watchdog, never, Journal> =>
  Layer.effect(
    Watchdog,
    makeWatchdog(decodeOptions(watchdogRows, options), decodeOptions(checkpointRows, options.checkpoints))
  )
