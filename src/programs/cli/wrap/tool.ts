/** The wrapped command. It leads a session, so that a signal reaches it and its children once, and by way of `wrap`. */
import { spawn } from "node:child_process"
import * as Effect from "effect/Effect"
import { signal } from "../../../layers/platform/signals.js"
import type { Environment } from "../../job/executables.js"
import { UsageError } from "../exit.js"
import { statusOf } from "../signals.js"

/** If this process is killed, its end of the pipe closes with no line, and the shell stops the group. */
const guard = (group: number) =>
  Effect.acquireRelease(
    Effect.sync(() =>
      spawn("/bin/sh", ["-c", `read -r _ || kill -TERM -${group}`], {
        detached: true,
        stdio: ["pipe", "ignore", "ignore"]
      }).on("error", () => {})
    ),
    ({ stdin }) => Effect.sync(() => stdin.on("error", () => {}).end("\n"))
  )

export const startTool = Effect.fnUntraced(function* (command: string, args: ReadonlyArray<string>, env: Environment) {
  const child = spawn(command, args, { env, detached: true, stdio: "inherit" })
  const exited = new Promise<number>((resolve, reject) => {
    child.on("error", reject).on("exit", (code, name) => resolve(code ?? statusOf(name ?? "")))
  })
  const status = Effect.tryPromise({
    try: () => exited,
    catch: (cause) => new UsageError({ message: `${command} cannot be started: ${cause}` })
  })
  const { pid } = child
  if (pid !== undefined) yield* guard(pid)
  return {
    status,
    /** False if nothing is left of its process group. */
    signal: (name: NodeJS.Signals | 0): boolean => pid !== undefined && signal(-pid, name)
  }
})
