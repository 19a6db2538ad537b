/** Where a setting of `launch` comes from: its option, else its variable in `Config`, else its default. */
import * as Config from "effect/Config"
import * as Effect from "effect/Effect"
import * as Predicate from "effect/Predicate"
import { InputError, variableName } from "../../errors/settings.js"
import { allSettings, type Given, type JobSettings, readSettings, type Setting } from "../../services/Settings.js"

const lookUp = (options: unknown, path: string) =>
  path.split(".").reduce((parent, key) => (Predicate.hasProperty(parent, key) ? parent[key] : undefined), options)

const find = Effect.fnUntraced(function* ({ launchDefault, name, notInConfig, option }: Setting, options: object) {
  const input = lookUp(options, option)
  if (Predicate.isNotNullable(input)) return { origin: option, input }
  const variable = variableName(name)
  const text = notInConfig ? "" : yield* Config.withDefault(Config.string(variable), "")
  const fallback = text.trim() || launchDefault
  return fallback === undefined ? undefined : { origin: variable, input: fallback }
})

export const chooseSettings = Effect.fnUntraced(function* (options: object): Effect.fn.Return<JobSettings, InputError> {
  const given = new Map<string, Given>()
  for (const setting of allSettings) {
    const found = yield* Effect.mapError(find(setting, options), ({ message }) => new InputError({ message }))
    if (found !== undefined) given.set(setting.name, found)
  }
  return yield* readSettings(given)
})
