/** Finds Python and other programs, as a shell would. */
import { accessSync, constants, existsSync, statSync } from "node:fs"
import { delimiter, join, resolve } from "node:path"
import * as Either from "effect/Either"
import { InputError } from "../../errors/settings.js"

export type Environment = Readonly<Record<string, string | undefined>>

const refuse = (message: string) => Either.left(new InputError({ message }))

/** Whether this process may use the file in this way. `mode` is one of `fs.constants`. */
export const allows = (path: string, mode: number): boolean => Either.isRight(Either.try(() => accessSync(path, mode)))

const isExecutable = (path: string) => allows(path, constants.X_OK) && statSync(path).isFile()

const searchPath = (env: Environment) => (env.PATH ?? "/usr/local/bin:/usr/bin:/bin").split(delimiter)

/** The file that a shell would run for this word. */
export const findExecutable = (command: string, env: Environment): string | undefined =>
  (command.includes("/") ? [resolve(command)] : searchPath(env).map((folder) => resolve(folder, command))).find(
    isExecutable
  )

export const whyNotExecutable = (command: string): string => {
  if (command.includes("/")) return existsSync(command) ? "is not an executable file" : "does not exist"
  return existsSync(command) ? `is not on PATH; the file here is ./${command}` : "is not on PATH"
}

/**
 * `PYTHON_EXEC`, else the Python of the active environment, else the one that started the supervisor
 * (python/regroup/_command.py), else the first on `PATH`.
 */
export const findInterpreter = (env: Environment): Either.Either<string, InputError> => {
  if (env.PYTHON_EXEC) {
    const named = findExecutable(env.PYTHON_EXEC, env)
    return named
      ? Either.right(named)
      : refuse(`PYTHON_EXEC names ${env.PYTHON_EXEC}, which ${whyNotExecutable(env.PYTHON_EXEC)}.`)
  }
  const path = searchPath(env)
  const active = [env.VIRTUAL_ENV, env.CONDA_PREFIX].flatMap((prefix) => (prefix ? [join(prefix, "bin")] : []))
  // Of two environments, the one activated last is ahead on PATH.
  const ordered = active.every((bin) => path.includes(bin)) ? path.filter((bin) => active.includes(bin)) : active
  const pythonsIn = (folder: string) => [resolve(folder, "python3"), resolve(folder, "python")]
  const own = env.REGROUP_OWN_PYTHON ? [env.REGROUP_OWN_PYTHON] : []
  const found = [...ordered.flatMap(pythonsIn), ...own, ...path.flatMap(pythonsIn)].find(isExecutable)
  return found
    ? Either.right(found)
    : refuse("no Python was found on PATH. Activate an environment, or set PYTHON_EXEC.")
}
