import { statSync } from "node:fs"
import { resolve } from "node:path"
import { fileURLToPath } from "node:url"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Layer from "effect/Layer"
import * as Predicate from "effect/Predicate"
import type { WorkerGroupStartupFailedError } from "../../errors/worker.js"
import { reuseProcesses } from "../../layers/worker-group/launchers/reuse.js"
import { processLayer } from "../../layers/worker-group/process/processes.js"
import type { Program } from "../../layers/worker-group/spec/options.js"
import { startupFailure } from "../../layers/worker-group/spec/startupFailure.js"
import type { Journal } from "../../services/Journal.js"
import type { WorkerGroup } from "../../services/WorkerGroup.js"

interface Invocation {
  readonly args?: ReadonlyArray<string> | undefined
  /** Added to this process's environment. */
  readonly env?: Readonly<Record<string, string>> | undefined
  readonly cwd?: string | undefined
}

/** A JavaScript or TypeScript module that calls `runWorker`, by path or URL; or any command. */
export type WorkerProgram =
  string | URL | (Invocation & ({ readonly module: string | URL } | { readonly command: string }))

const findModule = (module: string | URL, cwd = "."): Program => {
  const file = module instanceof URL || module.startsWith("file:") ? fileURLToPath(module) : resolve(cwd, module)
  if (statSync(file, { throwIfNoEntry: false })?.isFile()) return { _tag: "Node", file }
  throw new Error(`there is no module at ${file}. For an executable, give { command }`)
}

export const processGroup = (
  given: WorkerProgram,
  options: {
    readonly inPlace: boolean
    readonly standby: boolean
    readonly grace: Duration.Duration
    readonly maxRestarts: number | undefined
  }
): Layer.Layer<WorkerGroup, WorkerGroupStartupFailedError, Journal> =>
  Layer.unwrapEffect(
    Effect.try({
      try: () => {
        const target: Exclude<WorkerProgram, string | URL> =
          typeof given === "string" || given instanceof URL ? { module: given } : given
        if (!Predicate.hasProperty(target, "module") && !Predicate.hasProperty(target, "command")) {
          throw new Error("the worker must be an Effect, a module's path or URL, { module } or { command }")
        }
        const { args, cwd, env } = target
        const program: Program =
          "module" in target ? findModule(target.module, cwd) : { _tag: "Executable", command: target.command }
        const isModule = program._tag === "Node"
        return processLayer(
          { program, args, cwd, env, grace: options.grace, maxRestarts: options.maxRestarts, mustBeReady: isModule },
          reuseProcesses({ inPlace: options.inPlace, standby: options.standby && isModule })
        )
      },
      catch: startupFailure
    })
  )
