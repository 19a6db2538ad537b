import { spawn } from "node:child_process"
import * as Deferred from "effect/Deferred"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as Exit from "effect/Exit"
import * as Option from "effect/Option"

export interface Captured {
  /** The exit code, or a signal's name. Undefined if the time ran out. */
  readonly status: number | string | undefined
  /** The end of both streams. */
  readonly output: string
}

const keptCharacters = 16 * 1024

/** Descriptor 3 closes when the supervisor dies, however it dies, and the watcher then ends the whole process group. */
const guarded = `trap '' USR1 USR2; { read -r _ <&3; kill -KILL 0; } >/dev/null 2>&1 & exec "$@" 3<&- 2>&1`

/** Runs a short command under a deadline, and leaves nothing of its process group behind. */
export const capture = (argv: ReadonlyArray<string>, timeout: Duration.DurationInput): Effect.Effect<Captured> =>
  Effect.gen(function* () {
    const exited = yield* Deferred.make<number | string>()
    const drained = yield* Effect.makeLatch()
    let output = ""
    const child = yield* Effect.acquireRelease(
      Effect.sync(() =>
        spawn("/bin/sh", ["-c", guarded, "sh", ...argv], {
          detached: true,
          stdio: ["ignore", "pipe", "ignore", "pipe"]
        })
      ),
      (child) =>
        Effect.sync(() => {
          for (const stream of child.stdio ?? []) stream?.destroy()
          child.unref()
        })
    )
    child.on("error", (error) => Deferred.unsafeDone(exited, Exit.succeed(error.message)))
    child.on("exit", (code, signal) => Deferred.unsafeDone(exited, Exit.succeed(code ?? `${signal}`)))
    child.stdout
      ?.setEncoding("utf8")
      .on("close", () => drained.unsafeOpen())
      .on("data", (text: string) => {
        output = (output + text).slice(-keptCharacters)
      })

    const status = yield* Effect.timeoutOption(exited, timeout)
    // The watcher keeps the group's id in use, so it cannot have passed to a stranger.
    if (child.pid !== undefined) yield* Effect.ignore(Effect.try(() => process.kill(-Number(child.pid), "SIGKILL")))
    yield* Effect.timeoutOption(drained.await, "1 second")
    return { status: Option.getOrUndefined(status), output: output.trim() }
  }).pipe(Effect.scoped)
