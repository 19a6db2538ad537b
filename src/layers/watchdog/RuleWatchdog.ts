import * as Duration from "effect/Duration"
import * as Layer from "effect/Layer"
import type { Journal } from "../../services/Journal.js"
import { defaultSettings, type Settings, type Timeouts } from "../../services/Settings.js"
import { Watchdog } from "../../services/Watchdog.js"
import type { CheckpointOptions } from "../checkpoint-store/options.js"
import { makeWatchdog } from "./watchdog.js"

export interface Options extends Timeouts {
  /** How long ranks may wait for one another in PyTorch's `init_process_group`. Off by default. */
  readonly initTimeout?: Duration.DurationInput | undefined
  /** How long all the ranks may print nothing. Off by default. */
  readonly outputTimeout?: Duration.DurationInput | undefined
  /** Exit codes after which there is no restart. */
  readonly fatalExitCodes?: ReadonlyArray<number> | undefined
  /** Workers that use checkpoints need a `directory`. */
  readonly checkpoints?: CheckpointOptions | undefined
}

const settingsOf = (options: Options): Settings => {
  const duration = (name: Exclude<keyof Settings, "fatalExitCodes">) =>
    Duration.decode(options[name] ?? defaultSettings[name])
  return {
    monitorInterval: duration("monitorInterval"),
    hangWarn: duration("hangWarn"),
    collectiveTimeout: duration("collectiveTimeout"),
    startupTimeout: duration("startupTimeout"),
    initTimeout: duration("initTimeout"),
    healthCheckTimeout: duration("healthCheckTimeout"),
    progressTimeout: duration("progressTimeout"),
    outputTimeout: duration("outputTimeout"),
    shutdownTimeout: duration("shutdownTimeout"),
    fatalExitCodes: options.fatalExitCodes ?? defaultSettings.fatalExitCodes
  }
}

/** Matches the ranks' collectives, keeps their deadlines, and names the cause of a failure. */
export const layer = (options: Options = {}): Layer.Layer<Watchdog, never, Journal> =>
  Layer.effect(Watchdog, makeWatchdog(settingsOf(options), options.checkpoints))
