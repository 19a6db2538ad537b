import { spawn } from "node:child_process"
import * as Deferred from "effect/Deferred"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Option from "effect/Option"
import { inheritedEnvironment } from "./secrets.js"
import { signal } from "./signals.js"

export interface ExecOptions {
  readonly timeout: Duration.DurationInput
  /** The whole environment. By default, this process's without the job's secrets. */
  readonly env?: NodeJS.ProcessEnv
}

export interface ExecResult {
  /** The exit code, a signal's name, or the message of `spawnError`. Undefined if the time ran out. */
  readonly status: number | string | undefined
  /** The end of standard output and standard error together. */
  readonly output: string
  /** Why no process could be started. A program that is not found is exit code 127 instead, as in a shell. */
  readonly spawnError?: Error
}

const keptCharacters = 16 * 1024

/**
 * The command runs beside a background shell that reads descriptor 3. That closes when this process dies, even of
 * SIGKILL, and the shell then kills the whole process group.
 */
const wrapper = `trap '' USR1 USR2; { read -r _ <&3; kill -KILL 0; } >/dev/null 2>&1 & exec "$@" 3<&- 2>&1`

/** Runs a short command. Its process group is killed when it exits, when its time runs out, and on an interrupt. */
export const exec = (argv: ReadonlyArray<string>, { env, timeout }: ExecOptions): Effect.Effect<ExecResult> =>
  Effect.gen(function* () {
    const exited = yield* Deferred.make<Omit<ExecResult, "output">>()
    const drained = yield* Effect.makeLatch()
    let output = ""
    const child = yield* Effect.acquireRelease(
      Effect.sync(() =>
        spawn("/bin/sh", ["-c", wrapper, "sh", ...argv], {
          env: env ?? inheritedEnvironment(),
          detached: true,
          stdio: ["ignore", "pipe", "ignore", "pipe"]
        })
          .on("error", (error) =>
            Deferred.unsafeDone(exited, Exit.succeed({ status: error.message, spawnError: error }))
          )
          .on("exit", (code, signal) => Deferred.unsafeDone(exited, Exit.succeed({ status: code ?? `${signal}` })))
      ),
      (child) =>
        Effect.sync(() => {
          for (const stream of child.stdio ?? []) stream?.destroy()
          child.unref()
        })
    )
    const { pid, stdout } = child
    if (pid === undefined) return { ...(yield* exited), output }
    stdout
      ?.setEncoding("utf8")
      .on("close", () => drained.unsafeOpen())
      .on("data", (text: string) => {
        output = (output + text).slice(-keptCharacters)
      })

    // The background shell keeps the group's id in use, so that it cannot have passed to another process.
    const killGroup = Effect.sync(() => signal(-pid, "SIGKILL"))
    const ending = yield* Effect.ensuring(Effect.timeoutOption(exited, timeout), killGroup)
    // A daemon that left the group may hold the pipe open for ever.
    yield* Effect.timeoutOption(drained.await, "1 second")
    return { status: undefined, ...Option.getOrUndefined(ending), output: output.trim() }
  }).pipe(Effect.scoped)

/** Why a command failed, in one line: the last that it printed, else how it ended. */
export const describeFailure = ({ output, status }: ExecResult): string =>
  status === undefined
    ? "it did not finish in time"
    : output.split("\n").at(-1) || (typeof status === "number" ? `exit code ${status}` : status)
