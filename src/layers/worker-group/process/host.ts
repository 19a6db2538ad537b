import { spawn } from "node:child_process"
import { closeSync, constants, existsSync, openSync } from "node:fs"
import { join } from "node:path"
import * as Deferred from "effect/Deferred"
import * as Effect from "effect/Effect"
import * as FiberId from "effect/FiberId"
import type { WorkerGroupStartupFailedError } from "../../../errors/worker.js"
import { giveWayIfDue } from "../../../services/turns.js"
import { ignoring } from "../../platform/signals.js"
import { makeTracker } from "../cleanup/tracker.js"
import { makePipePool } from "../output/pipes.js"
import { jobEnvironment } from "../spec/environment.js"
import {
  assignPipes,
  type Command,
  type ExitStatus,
  type HostedProcess,
  type Launcher,
  type PipePair,
  type ProcessHost
} from "../spec/launcher.js"
import type { ProcessOptions } from "../spec/options.js"
import { startupFailure } from "../spec/startupFailure.js"
import { keepFolder } from "./privateFolder.js"

const spawnFailure = (error: unknown, command: string, cwd: string | undefined) => {
  const code = error instanceof Error && "code" in error ? error.code : undefined
  if (cwd !== undefined && !existsSync(cwd)) return startupFailure(`the working folder ${cwd} does not exist`)
  if (code === "ENOENT") return startupFailure(`${command}, or the interpreter on its first line, was not found`)
  return startupFailure(code === "EACCES" ? `${command} is not executable` : error)
}

/** What the job's processes need, for as long as the job lasts. Closing the scope kills any that are left. */
export const makeHost = Effect.fnUntraced(function* (options: ProcessOptions, bootFolder: string | undefined) {
  const tracker = yield* makeTracker
  const { folder } = tracker
  const { listen, restore } = yield* keepFolder(folder)
  const pipePool = yield* makePipePool(folder)

  const start = ({ args, command, env }: Command, pipes: PipePair) =>
    Effect.async<HostedProcess, WorkerGroupStartupFailedError>((resume) => {
      const fail = (error: unknown) => resume(Effect.fail(spawnFailure(error, command, options.cwd)))
      const streams: Array<number> = []
      try {
        for (const path of [pipes.stdout, pipes.stderr]) streams.push(openSync(path, constants.O_WRONLY))
        const [program, line] = ignoring(options.ignoredSignals ?? [], command, args)
        const child = spawn(program, line, { cwd: options.cwd, env, detached: true, stdio: ["inherit", ...streams] })
        child.on("error", fail)
        if (child.pid === undefined) return
        const exited = Deferred.unsafeMake<ExitStatus>(FiberId.none)
        child.on("exit", (code, signal) => Deferred.unsafeDone(exited, Effect.succeed({ code, signal })))
        // A process that even SIGKILL cannot end must not keep the supervisor from exiting.
        child.unref()
        const hosted = { pid: child.pid, pipes, exit: Deferred.await(exited) }
        tracker.adopt(hosted)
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
    listen,
    env: { ...jobEnvironment(options, socket, bootFolder), ...tracker.marker },
    takePipes: pipePool.take,
    takeBack: pipePool.takeBack,
    // Node blocks for milliseconds as it starts a process, and a job starts many in a row.
    spawn: (command, pipes) => Effect.zipRight(giveWayIfDue, start(command, pipes)),
    spare: tracker.spare
  }
  return { host, tracker, socket, restore }
})

/** Starts every rank as a new process. */
export const coldLauncher = (host: ProcessHost): Launcher => ({
  start: Effect.fnUntraced(function* (_attempt, specs, enrol) {
    const assigned = yield* assignPipes(host, specs)
    for (const { pipes, spec } of assigned) {
      yield* host.spawn(spec, pipes).pipe(
        Effect.mapError(({ cause }) => startupFailure(cause, [spec.rank])),
        Effect.flatMap((hosted) => enrol(spec, { ...hosted, warm: false, onTrial: false })),
        Effect.uninterruptible
      )
    }
  })
})
