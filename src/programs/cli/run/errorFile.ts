import { writeFile } from "node:fs/promises"
import { constants } from "node:os"
import { dirname } from "node:path"
import * as Effect from "effect/Effect"
import type { JobError } from "../../../errors/job.js"
import { makeFolders, onDisk } from "../../../layers/platform/files.js"
import { isSignal } from "../../../layers/platform/signals.js"

/** As Python gives it: a signal is its number, negated. */
const exitCodeOf = (error: JobError): number => {
  if (error._tag === "UserExceptionWithTraceback") return error.exitCode ?? 1
  if (error._tag !== "WorkerExitedError") return 1
  return error.signal !== null && isSignal(error.signal) ? -constants.signals[error.signal] : (error.code ?? 1)
}

/**
 * Writes the root cause in the format of torchrun's error file. It is made from the verdict, and not copied from a
 * rank's file, so it needs no `@record` and is the same on every node.
 */
export const writeErrorFile = (file: string, error: JobError, now: number): Effect.Effect<void, string> =>
  Effect.tryPromise({
    try: () => {
      const raised = error._tag === "UserExceptionWithTraceback"
      const message = {
        message: raised ? error.summary : error.message,
        extraInfo: { py_callstack: raised ? error.traceback : "", timestamp: `${Math.floor(now / 1000)}` },
        errorCode: exitCodeOf(error)
      }
      return onDisk(makeFolders(dirname(file)).then(() => writeFile(file, JSON.stringify({ message }))))
    },
    catch: (cause) => `TORCHELASTIC_ERROR_FILE was not written: ${cause}`
  }).pipe(Effect.timeoutFail({ duration: "2 seconds", onTimeout: () => `the file system does not answer, at ${file}` }))
