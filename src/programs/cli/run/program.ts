/** Finds what the workers will run, so that a missing script or interpreter is named before anything starts. */
import { constants, existsSync } from "node:fs"
import { join } from "node:path"
import * as Either from "effect/Either"
import { nearest } from "../../../errors/suggest.js"
import type { Program } from "../../../layers/worker-group/spec/options.js"
import { allows, type Environment, findExecutable, findInterpreter, whyNotExecutable } from "../../job/executables.js"
import { commands } from "../commands.js"
import { UsageError } from "../exit.js"
import type { Flags } from "./flags.js"
import { asUsageError } from "./values.js"

const refuse = (message: string) => Either.left(new UsageError({ message }))

export const findPython = (env: Environment): Either.Either<string, UsageError> =>
  Either.mapLeft(findInterpreter(env), asUsageError)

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
