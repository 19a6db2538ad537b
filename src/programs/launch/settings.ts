import * as Config from "effect/Config"
import * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import { WorkerGroupStartupFailedError } from "../../errors/worker.js"
import { defaultSettings, type Settings, type Timeouts } from "../../services/Settings.js"
import { readDuration } from "../../services/settings/forms.js"
import type { RecoveryMode } from "../../services/survivors.js"

const maxWorldSize = 100_000

const refuse = (cause: string) => new WorkerGroupStartupFailedError({ ranks: [], cause })

/** An option's value, else its variable's. `read` gives undefined for what is not `expected`. */
const setting = <A>(
  option: string,
  given: unknown,
  expected: string,
  read: (input: unknown) => A | undefined,
  name = option
) =>
  Effect.gen(function* () {
    const variable = `REGROUP_${name.replace(/[A-Z]/g, "_$&").toUpperCase()}`
    const text = Config.string(variable).pipe(Config.withDefault(""))
    const input = given ?? (yield* Effect.mapError(text, (error) => refuse(error.message))).trim()
    if (given === undefined && input === "") return undefined
    const value = read(input)
    if (value !== undefined) return value
    return yield* refuse(`${given === undefined ? variable : option} must be ${expected}, not ${input}`)
  })

/** The command's forms are read too, so that one variable serves both. */
const duration = (option: keyof Timeouts, given: Timeouts, { zero } = { zero: false }) =>
  setting(option, given[option], `a duration${zero ? "" : " above 0"}, such as "5 seconds", or off`, (input) => {
    if (typeof input === "number" && !(input >= 0)) return input === -1 ? Duration.infinity : undefined
    const fromText = typeof input === "string" ? readDuration(input) : undefined
    const value = fromText ?? Option.getOrUndefined(Duration.decodeUnknown(input))
    return value === undefined || (!zero && Duration.isZero(value)) ? undefined : value
  }).pipe(Effect.map((value) => value ?? defaultSettings[option]))

const whole = (min: number, max: number) => (input: unknown) => {
  const value = Number(input)
  return value === Math.trunc(value) && value >= min && value <= max ? value : undefined
}

export const readSettings = (given: Timeouts): Effect.Effect<Settings, WorkerGroupStartupFailedError> =>
  Effect.all({
    monitorInterval: duration("monitorInterval", given),
    hangWarn: duration("hangWarn", given),
    collectiveTimeout: duration("collectiveTimeout", given),
    startupTimeout: duration("startupTimeout", given),
    healthCheckTimeout: duration("healthCheckTimeout", given),
    progressTimeout: duration("progressTimeout", given),
    shutdownTimeout: duration("shutdownTimeout", given, { zero: true })
  }).pipe(Effect.map((chosen) => ({ ...defaultSettings, ...chosen })))

export const readWorldSize = (given: number | undefined): Effect.Effect<number, WorkerGroupStartupFailedError> =>
  Effect.map(
    setting("worldSize", given, `a whole number from 1 to ${maxWorldSize}`, whole(1, maxWorldSize)),
    (size) => size ?? 1
  )

export const readRecovery = (
  given: RecoveryMode | undefined
): Effect.Effect<RecoveryMode | undefined, WorkerGroupStartupFailedError> =>
  setting("recovery", given, '"restart" or "in-place"', (input) =>
    input === "restart" || input === "in-place" ? input : undefined
  )

/** -1 is no limit. */
export const readMaxRestarts = (given: number | undefined): Effect.Effect<number, WorkerGroupStartupFailedError> =>
  Effect.map(
    setting("restart", given, "a whole number, or -1 for no limit", whole(-1, Number.POSITIVE_INFINITY), "maxRestarts"),
    (restarts = 0) => (Number.isFinite(restarts) ? restarts : -1)
  )
