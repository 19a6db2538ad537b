/** Finds what the worker processes of `launch` will run, so that a missing file is named before anything starts. */
import { existsSync, statSync } from "node:fs"
import { resolve } from "node:path"
import { fileURLToPath } from "node:url"
import * as Either from "effect/Either"
import * as Predicate from "effect/Predicate"
import { InputError } from "../../errors/settings.js"
import type { Output, Program } from "../../layers/worker-group/spec/options.js"
import { findInterpreter } from "../job/executables.js"
import type { Workers } from "../job/workers.js"

interface Invocation {
  readonly args?: ReadonlyArray<string> | undefined
  /** Added to this process's environment. */
  readonly env?: Readonly<Record<string, string>> | undefined
  readonly cwd?: string | undefined
}

type Target = Invocation &
  (
    | { readonly module: string | URL }
    | { readonly command: string }
    | {
        /** The script. It is run by `PYTHON_EXEC`, else by the active environment's Python, else by the one on `PATH`. */
        readonly python: string | URL
      }
  )

/** A JavaScript or TypeScript module that calls `runWorker`, by path or URL; a Python script; or any command. */
export type WorkerProgram = string | URL | Target

const refuse = (message: string) => Either.left(new InputError({ message }))

const notAWorker = "the worker must be an Effect, a module's path or URL, { module }, { python } or { command }"

const notAnOutput = 'output must be "inherit", "discard", "logger" or a function'

const isOutput = (output: unknown) =>
  ["inherit", "discard", "logger"].some((name) => name === output) || Predicate.isFunction(output)

const pathOf = (file: string | URL, cwd = ".") =>
  file instanceof URL || file.startsWith("file:") ? fileURLToPath(file) : resolve(cwd, file)

const findProgram = (target: Target): Either.Either<Program, InputError> => {
  if (!Predicate.isObject(target)) return refuse(notAWorker)
  if ("module" in target) {
    const file = pathOf(target.module, target.cwd)
    return statSync(file, { throwIfNoEntry: false })?.isFile()
      ? Either.right({ _tag: "Node", file })
      : refuse(`there is no module at ${file}. For an executable, give { command }`)
  }
  if ("command" in target) return Either.right({ _tag: "Executable", command: target.command })
  if (!("python" in target)) return refuse(notAWorker)
  const script = pathOf(target.python, target.cwd)
  if (!existsSync(script)) return refuse(`there is no Python script at ${script}`)
  return Either.map(findInterpreter({ ...process.env, ...target.env }), (interpreter) => ({
    _tag: "Python",
    interpreter,
    mode: "script",
    target: script
  }))
}

export const processesOf = (given: WorkerProgram, output?: Output): Either.Either<Workers, InputError> =>
  Either.gen(function* () {
    if (output !== undefined && !isOutput(output)) return yield* refuse(notAnOutput)
    const target = typeof given === "string" || given instanceof URL ? { module: given } : given
    const program = yield* yield* Either.try({
      try: () => findProgram(target),
      catch: (error) => new InputError({ message: error instanceof Error ? error.message : String(error) })
    })
    const { args, cwd, env }: Invocation = target
    return { _tag: "Processes", program, args, cwd, env, output, mustBeReady: program._tag === "Node" }
  })
