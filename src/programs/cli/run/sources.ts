/** Where a flag's value comes from: the command line, else its variable, else Slurm, else its default. */
import * as Either from "effect/Either"
import { badValue, flagName, isServiceLink, variableName } from "../../../errors/settings.js"
import { allSettings, type Given, type JobSettings, readSettings } from "../../../services/Settings.js"
import type { Environment } from "../../job/executables.js"
import type { UsageError } from "../exit.js"
import { allFlags, Flags, regroupFlags, torchrunFlags } from "./flags.js"
import { slurmDefaults } from "./slurm.js"
import { asUsageError, decodeAll } from "./values.js"

/** The first that is set wins. torchrun's come first, so that they mean what they mean to torchrun. */
const variablesOf = (key: string) => {
  const setting = allSettings.find(({ name }) => name === key)
  return [
    ...(key in torchrunFlags ? [variableName(key, "PET")] : []),
    ...(setting?.torchrunVariable ? [setting.torchrunVariable] : []),
    ...(setting || key in regroupFlags ? [variableName(key)] : [])
  ]
}

const settingsIn = (texts: ReadonlyMap<string, string>, originOf: (key: string) => string) =>
  Either.gen(function* () {
    const given = new Map<string, Given>()
    for (const [key, text] of texts) given.set(key, { origin: originOf(key), input: text.trim() })
    // An empty flag is most often a shell variable that was not set. It is a value only where the setting is a list.
    const empty = allSettings.find((row) => given.get(row.name)?.input === "" && !Array.isArray(row.default))
    if (empty !== undefined) return yield* Either.left(badValue(originOf(empty.name), empty.form.expected, ""))
    return yield* readSettings(given)
  }).pipe(Either.mapLeft(asUsageError))

export interface Chosen {
  readonly flags: Flags
  readonly settings: JobSettings
  readonly rankEnv: Readonly<Record<string, string>> | undefined
  /** Whether the user or Slurm chose a value, as opposed to leaving the default. */
  readonly isSet: (key: string) => boolean
}

export const chooseFlags = (given: ReadonlyMap<string, string>, env: Environment): Either.Either<Chosen, UsageError> =>
  Either.gen(function* () {
    const texts = new Map(given)
    const origins = new Map<string, string>()
    const setIfUnset = (key: string, text: string | undefined, origin: string) => {
      if (!text || texts.has(key)) return
      texts.set(key, text)
      origins.set(key, origin)
    }
    const originOf = (key: string) => origins.get(key) ?? flagName(key)
    const decode = () => decodeAll(Flags, texts, originOf)

    // Scripts pass `--rdzv-id "$ID"` with nothing in it, and torchrun takes that.
    for (const key of ["rdzvId", "localAddr", "logDir", "masterAddr"]) if (texts.get(key) === "") texts.delete(key)
    for (const key of Object.keys(allFlags)) {
      for (const variable of variablesOf(key))
        if (!isServiceLink(variable, env[variable])) setIfUnset(key, env[variable], variable)
    }
    const own = yield* decode()
    const settings = yield* settingsIn(texts, originOf)
    const placed = yield* slurmDefaults(env, {
      nnodes: own.standalone ? { min: 1, max: 1 } : texts.has("nnodes") ? own.nnodes : undefined,
      oneWorker: (own.nprocPerNode ?? 1) === 1 && own.rankTable === undefined,
      backend: own.rdzvBackend,
      endpoint: own.rdzvEndpoint.length > 0,
      placed: ["rdzvBackend", "nodeRank", "masterAddr", "masterPort"].some((key) => texts.has(key))
    })
    for (const [key, text] of placed.flags) setIfUnset(key, text, `Slurm's value for ${flagName(key)}`)
    return {
      flags: placed.flags.size === 0 ? own : yield* decode(),
      settings,
      rankEnv: placed.rankEnv,
      isSet: (key) => texts.has(key)
    }
  })
