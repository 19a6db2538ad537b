/** Finds what the workers will run, so that a missing script or interpreter is named before anything starts. */
import { accessSync, constants, existsSync, statSync } from "node:fs"
import { delimiter, join, resolve } from "node:path"
import * as Either from "effect/Either"
import { nearest } from "../../../errors/suggest.js"
import type { Program } from "../../../layers/worker-group/spec/options.js"
import { commands } from "../commands.js"
import { UsageError } from "../exit.js"
import type { Flags } from "./flags.js"
import type { Environment } from "./slurm.js"

const refuse = (message: string) => Either.left(new UsageError({ message }))

const allows = (path: string, mode: number) => Either.isRight(Either.try(() => accessSync(path, mode)))

const isExecutable = (path: string) => allows(path, constants.X_OK) && statSync(path).isFile()

const searchPath = (env: Environment) => (env.PATH ?? "/usr/local/bin:/usr/bin:/bin").split(delimiter)

/** The file that a shell would run for this word. */
export const findExecutable = (command: string, env: Environment): string | undefined =>
  (command.includes("/") ? [resolve(command)] : searchPath(env).map((folder) => resolve(folder, command))).find(
    isExecutable
  )

const whyNotExecutable = (command: string) => {
  if (command.includes("/")) return existsSync(command) ? "is not an executable file" : "does not exist"
  return existsSync(command) ? `is not on PATH; the file here is ./${command}` : "is not on PATH"
}

/** `PYTHON_EXEC`, else the Python of the active environment, else the first on `PATH`. */
export const findPython = (env: Environment): Either.Either<string, UsageError> => {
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
  const found = [...ordered, ...path]
    .flatMap((folder) => [resolve(folder, "python3"), resolve(folder, "python")])
    .find(isExecutable)
  return found
    ? Either.right(found)
    : refuse("no Python was found on PATH. Activate an environment, or set PYTHON_EXEC.")
}

const checkScript = (script: string, env: Environment): Either.Either<void, UsageError> => {
  if (
    allows(`${script}/`, constants.F_OK) &&
    !["py", "pyc"].some((end) => existsSync(join(script, `__main__.${end}`)))
  ) {
    return refuse(`${script} is a folder, not a script.`)
  }
  // With the rank macro in it, the name differs by rank.
  if (allows(script, constants.R_OK) || /\$\{?local_rank/.test(script)) return Either.void
  if (existsSync(script)) return refuse(`the script ${script} cannot be read.`)
  const command = /^[\w-]+$/.test(script)
    ? nearest(script, [...Object.keys(commands), "--help", "--version"])
    : undefined
  if (findExecutable(script, env)) return refuse(`the script ${script} does not exist. For a command, add --no-python.`)
  return refuse(`the script ${script} does not exist.${command ? ` Did you mean regroup ${command}?` : ""}`)
}

export const chooseProgram = (target: string, flags: Flags, env: Environment): Either.Either<Program, UsageError> =>
  Either.gen(function* () {
    const mode = flags.runPath ? "run-path" : flags.module ? "module" : "script"
    if (mode === "module" && flags.noPython) return yield* refuse("--module and --no-python cannot be used together.")
    const direct = mode === "script" && flags.noPython
    if (direct && findExecutable(target, env)) return { _tag: "Executable", command: target }
    const forNode = mode === "script" && /\.([cm]?[jt]s|[jt]sx)$/.test(target)
    if (direct && !forNode) return yield* refuse(`the program ${target} ${whyNotExecutable(target)}.`)
    if (mode !== "module") yield* checkScript(target, env)
    return forNode
      ? { _tag: "Node", file: target }
      : { _tag: "Python", interpreter: yield* findPython(env), mode, target }
  })
