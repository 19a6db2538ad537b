import * as Config from "effect/Config"
import * as ConfigError from "effect/ConfigError"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { WorkerGroupStartupFailedError } from "../../errors/worker.js"
import { defaultSettings, type Settings } from "../../services/Settings.js"
import { Grace, Interval, Restarts, Timeout } from "../cli/run/values.js"

/** Each is also read from `Config`, as `REGROUP_HANG_WARN` for `hangWarn`. `Duration.infinity` turns a deadline off. */
export interface Timeouts {
  /** How often health checks run, and a worker process gives a sign of life. 1 second by default. */
  readonly monitorInterval?: Duration.DurationInput | undefined
  /** When to name late and silent ranks in a warning. 60 seconds by default. */
  readonly hangWarn?: Duration.DurationInput | undefined
  /** How long a round may wait for its last rank. Off by default. */
  readonly collectiveTimeout?: Duration.DurationInput | undefined
  /** How long the ranks may take to be ready. 15 minutes by default. */
  readonly startupTimeout?: Duration.DurationInput | undefined
  /** How long a rank may give no sign of life. Off by default. */
  readonly healthCheckTimeout?: Duration.DurationInput | undefined
  /** How long a rank may neither report nor finish a collective. Off by default. */
  readonly progressTimeout?: Duration.DurationInput | undefined
  /** The grace period between asking the workers to stop and forcing them. 30 seconds by default. */
  readonly shutdownTimeout?: Duration.DurationInput | undefined
}

const maxWorldSize = 100_000

const refuse = (cause: string) => new WorkerGroupStartupFailedError({ ranks: [], cause })

const variableOf = (option: string) => `REGROUP_${option.replace(/[A-Z]/g, "_$&").toUpperCase()}`

const configured = <A>(option: string, config: (name: string) => Config.Config<A>) =>
  Config.option(config(variableOf(option))).pipe(
    Effect.map(Option.getOrUndefined),
    Effect.mapError((error) => {
      const first = ConfigError.isOr(error) ? error.left : error
      return refuse(`${variableOf(option)} is not valid: ${first.message.split("─ ").at(-1)}`)
    })
  )

/** The command's forms come first, so that one variable serves both. Effect's own, such as `5 seconds`, follow. */
const duration = (option: keyof Timeouts, given: Timeouts, text: typeof Timeout) =>
  Effect.gen(function* () {
    const input =
      given[option] ??
      (yield* configured(option, (name) => Config.orElse(Schema.Config(name, text), () => Config.duration(name))))
    if (input === undefined) return defaultSettings[option]
    const value = Option.getOrUndefined(Duration.decodeUnknown(input))
    if (value !== undefined && (text === Grace || !Duration.isZero(value))) return value
    return yield* refuse(`${option} must be a duration above 0, or Duration.infinity to turn it off, not ${input}`)
  })

export const readSettings = (given: Timeouts): Effect.Effect<Settings, WorkerGroupStartupFailedError> =>
  Effect.all({
    monitorInterval: duration("monitorInterval", given, Interval),
    hangWarn: duration("hangWarn", given, Timeout),
    collectiveTimeout: duration("collectiveTimeout", given, Timeout),
    startupTimeout: duration("startupTimeout", given, Timeout),
    healthCheckTimeout: duration("healthCheckTimeout", given, Timeout),
    progressTimeout: duration("progressTimeout", given, Timeout),
    shutdownTimeout: duration("shutdownTimeout", given, Grace)
  }).pipe(Effect.map((chosen) => ({ ...defaultSettings, ...chosen })))

export const readWorldSize = (given: number | undefined): Effect.Effect<number, WorkerGroupStartupFailedError> =>
  Effect.gen(function* () {
    const size = given ?? (yield* configured("worldSize", Config.integer)) ?? 1
    if (Number.isInteger(size) && size >= 1 && size <= maxWorldSize) return size
    return yield* refuse(`worldSize must be a whole number from 1 to ${maxWorldSize}, not ${size}`)
  })

export const readMaxRestarts = (given: number | undefined): Effect.Effect<number, WorkerGroupStartupFailedError> =>
  Effect.gen(function* () {
    const restarts = given ?? (yield* configured("maxRestarts", (name) => Schema.Config(name, Restarts))) ?? 0
    if (restarts === Number.POSITIVE_INFINITY) return -1
    if (Number.isInteger(restarts) && restarts >= -1) return restarts
    return yield* refuse(`restart must be a Schedule, a whole number, or -1 for no limit, not ${restarts}`)
  })
