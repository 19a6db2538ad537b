import * as Data from "effect/Data"

/** `--hang-warn` for `hangWarn`. */
export const flagName = (name: string): string => `--${name.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`)}`

/** `REGROUP_HANG_WARN` for `hangWarn`. */
export const variableName = (name: string, prefix = "REGROUP"): string =>
  `${prefix}_${name.replace(/[A-Z]/g, "_$&").toUpperCase()}`

/** `--hang-warn (hangWarn)`, for a message that users of the command and of the library may both see. */
export const settingName = (name: string): string => `${flagName(name)} (${name})`

/**
 * A job's input cannot be used, and no worker has been started. Users never see this tag: the command exits with
 * status 2, and `launch` fails with `WorkerGroupStartupFailedError`.
 */
export class InputError extends Data.TaggedError("InputError")<{ readonly message: string }> {}

const maxShown = 60

/** `origin` is the flag, variable or option that held the value. */
export const badValue = (origin: string, expected: string, input: unknown): InputError => {
  const text = String(input)
  const shown = text.length > maxShown ? `${text.slice(0, maxShown - 1)}…` : text
  return new InputError({
    message: `${origin} must be ${expected}, not ${typeof input === "string" ? JSON.stringify(shown) : shown}.`
  })
}

/** Kubernetes gives every pod `<SERVICE>_PORT=tcp://…` for each Service, and one may be named `regroup-metrics`. */
export const isServiceLink = (variable: string, text: string | undefined): boolean =>
  variable.endsWith("_PORT") && /^(tcp|udp|sctp):\/\//.test(text ?? "")
