import { closeSync, constants, openSync, readSync } from "node:fs"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import type { Exited } from "../../services/WorkerGroup.js"
import type { RankFiles } from "./environment.js"
import { fatalStack } from "./faulthandler.js"
import type { ExitStatus } from "./launcher.js"

const maxEvidenceBytes = 1024 * 1024
const lastLineCount = 20
const lastOutputLength = 4000

/** The start of a file that a worker wrote, and so could be anything. */
export const readEvidence = (path: string): string => {
  let fd: number | undefined
  try {
    fd = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK)
    const bytes = Buffer.allocUnsafe(maxEvidenceBytes)
    return bytes.toString("utf8", 0, readSync(fd, bytes))
  } catch {
    return ""
  } finally {
    if (fd !== undefined) closeSync(fd)
  }
}

const decodeErrorFile = Schema.decodeUnknownOption(
  Schema.parseJson(
    Schema.Struct({
      message: Schema.Union(
        Schema.String,
        Schema.Struct({
          message: Schema.String,
          extraInfo: Schema.optional(Schema.Struct({ py_callstack: Schema.optional(Schema.String) }))
        })
      )
    })
  )
)

const readRecorded = (path: string): Exited["recorded"] => {
  const text = readEvidence(path)
  const message = text === "" ? undefined : Option.getOrUndefined(decodeErrorFile(text))?.message
  if (typeof message === "string") return { summary: message, traceback: "" }
  return message && { summary: message.message, traceback: message.extraInfo?.py_callstack ?? "" }
}

/** The last lines as a terminal would have left them: a progress bar's redrawings are dropped. */
const lastLines = (text: string, count = lastLineCount): string =>
  text
    .trimEnd()
    .split(/\r*\n/)
    .slice(-count)
    .map((line) => line.slice(line.lastIndexOf("\r") + 1))
    .join("\n")
    .slice(-lastOutputLength)

/** What an ended rank left behind. */
export const gatherEvidence = (
  status: ExitStatus,
  files: RankFiles,
  tails: { readonly stdout: string; readonly stderr: string }
): Pick<Exited, "lastOutput" | "recorded" | "stack"> => {
  const errors = lastLines(tails.stderr)
  // Standard error may hold only an old warning, where the rank's last words went to standard output.
  const lastOutput = errors
    ? lastLines(`${lastLines(tails.stdout, 3)}\n${errors}`.replace(/^\n/, ""))
    : lastLines(tails.stdout)
  if (status.code === 0) return { lastOutput }
  const recorded = readRecorded(files.error)
  // A script that turns faulthandler on by itself, as `@record` does, points it at standard error.
  const stack = fatalStack(readEvidence(files.fault)) ?? fatalStack(tails.stderr)
  return { lastOutput, ...(recorded && { recorded }), ...(stack && { stack }) }
}
