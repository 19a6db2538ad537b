/** Where a flag's value comes from: the command line, else its variable, else Slurm, else its default. */
import * as Either from "effect/Either"
import type { UsageError } from "../exit.js"
import { Flags, flagName, regroupFlags, torchrunFlags } from "./flags.js"
import { type Environment, slurmDefaults } from "./slurm.js"
import { decodeAll } from "./values.js"

export const variableName = (key: string): string =>
  `${key in torchrunFlags ? "PET" : "REGROUP"}_${key.replace(/[A-Z]/g, "_$&").toUpperCase()}`

const variablesOf = (key: string) =>
  key === "shutdownTimeout" ? [variableName(key), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] : [variableName(key)]

export interface Chosen {
  readonly flags: Flags
  /** Whether the user or Slurm chose a value, as opposed to leaving the default. */
  readonly isSet: (key: keyof Flags) => boolean
}

export const chooseFlags = (given: ReadonlyMap<string, string>, env: Environment): Either.Either<Chosen, UsageError> =>
  Either.gen(function* () {
    const texts = new Map(given)
    const origins = new Map<string, string>()
    const offer = (key: string, text: string | undefined, origin: string) => {
      if (!text || texts.has(key)) return
      texts.set(key, text)
      origins.set(key, origin)
    }
    const decode = () => decodeAll(Flags, texts, (key) => origins.get(key) ?? flagName(key))

    // Scripts pass `--rdzv-id "$ID"` with nothing in it, and torchrun takes that.
    for (const key of ["rdzvId", "localAddr", "logDir", "masterAddr"]) if (texts.get(key) === "") texts.delete(key)
    for (const key of Object.keys({ ...torchrunFlags, ...regroupFlags })) {
      for (const variable of variablesOf(key)) offer(key, env[variable], variable)
    }
    const own = yield* decode()
    const placed = yield* slurmDefaults(env, {
      nnodes: own.standalone ? 1 : texts.has("nnodes") ? own.nnodes.max : undefined,
      backend: own.rdzvBackend,
      endpoint: own.rdzvEndpoint.length > 0
    })
    for (const [key, text] of placed) offer(key, text, `Slurm's value for ${flagName(key)}`)
    return { flags: placed.size === 0 ? own : yield* decode(), isSet: (key) => texts.has(key) }
  })
