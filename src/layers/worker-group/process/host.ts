import { spawn } from "node:child_process"
import { closeSync, constants, existsSync, openSync } from "node:fs"
import { join } from "node:path"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as FiberId from "effect/FiberId"
import type { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import { makeFamily } from "../cleanup/tracker.js"
import { makeOutlets } from "../output/pipes.js"
import { jobEnvironment } from "../spec/environment.js"
import type { Command, ExitStatus, HostedProcess, Launcher, Outlet, ProcessHost } from "../spec/launcher.js"
import type { ProcessOptions } from "../spec/options.js"
import { startupFailure } from "../spec/startupFailure.js"

const spawnFailure = (error: unknown, command: string, cwd: string | undefined) => {
  const code = error instanceof Error && "code" in error ? error.code : undefined
  if (cwd !== undefined && !existsSync(cwd)) return startupFailure(`the working folder ${cwd} does not exist`)
  if (code === "ENOENT") return startupFailure(`${command}, or the interpreter on its first line, was not found`)
  return startupFailure(code === "EACCES" ? `${command} is not executable` : error)
}

/** What the job's processes need, for as long as the job lasts. Closing the scope kills any that are left. */
export const makeHost = Effect.fnUntraced(function* (options: ProcessOptions, bootFolder: string | undefined) {
  const family = yield* makeFamily
  const { folder } = family
  const outlets = yield* makeOutlets(folder)

  const start = ({ args, command, env }: Command, outlet: Outlet) =>
    Effect.async<HostedProcess, WorkerGroupStartupFailedError>((resume) => {
      const fail = (error: unknown) => resume(Effect.fail(spawnFailure(error, command, options.cwd)))
      const streams: Array<number> = []
      try {
        for (const path of [outlet.stdout, outlet.stderr]) streams.push(openSync(path, constants.O_WRONLY))
        const child = spawn(command, args, { cwd: options.cwd, env, detached: true, stdio: ["inherit", ...streams] })
        child.on("error", fail)
        if (child.pid === undefined) return
        const exited = Deferred.unsafeMake<ExitStatus>(FiberId.none)
        child.on("exit", (code, signal) => Deferred.unsafeDone(exited, Effect.succeed({ code, signal })))
        // A process that even SIGKILL cannot end must not keep the supervisor from exiting.
        child.unref()
        const hosted = { pid: child.pid, outlet, exit: Deferred.await(exited) }
        family.adopt(hosted)
        resume(Effect.succeed(hosted))
      } catch (error) {
        fail(error)
      } finally {
        streams.forEach(closeSync)
      }
    })

  const socket = join(folder, "control")
  const host: ProcessHost = {
    folder,
    env: { ...jobEnvironment(options, socket, bootFolder), ...family.marker },
    outlets: outlets.take,
    takeBack: outlets.takeBack,
    spawn: start,
    spare: family.spare
  }
  return { host, family, socket }
})

/** Starts every rank as a new process. */
export const coldLauncher = (host: ProcessHost): Launcher => ({
  start: Effect.fnUntraced(function* (_attempt, specs) {
    const outlets = yield* host.outlets(specs.length)
    const pairs = outlets.flatMap((outlet, index) => (specs[index] ? [{ outlet, spec: specs[index] }] : []))
    return yield* Effect.forEach(pairs, ({ outlet, spec }) =>
      Effect.mapBoth(host.spawn(spec, outlet), {
        onFailure: ({ cause }) => startupFailure(cause, [spec.rank]),
        onSuccess: (hosted) => ({ ...hosted, warm: false, onTrial: false })
      })
    )
  })
})
