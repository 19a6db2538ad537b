import { closeSync, constants, openSync, readSync } from "node:fs"
import { open } from "node:fs/promises"
import * as Effect from "effect/Effect"
import * as Option from "effect/Option"
import * as Schema from "effect/Schema"
import { cutSummary, cutTraceback } from "../../../errors/cut.js"
import { shorten } from "../../../errors/shorten.js"
import type { Exited } from "../../../services/WorkerGroup.js"
import type { FolderQueue } from "../../platform/folderQueue.js"
import type { RankFiles } from "../spec/environment.js"
import type { ExitStatus } from "../spec/launcher.js"
import { fatalStack, isDumpLine } from "./faulthandler.js"

const maxEvidenceBytes = 1024 * 1024
const lastLineCount = 20
const lastLineLength = 1000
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

/** The error file is in the run folder, if there is one, and then the verdict does without it sooner than wait. */
export const readErrorFile = ({ error: path }: RankFiles, queue: FolderQueue | undefined): Effect.Effect<string> => {
  if (queue === undefined) return Effect.sync(() => readEvidence(path))
  const read = async () => {
    const handle = await open(path, constants.O_RDONLY | constants.O_NONBLOCK)
    const { buffer, bytesRead } = await handle.read(Buffer.allocUnsafe(maxEvidenceBytes)).finally(() => handle.close())
    return buffer.toString("utf8", 0, bytesRead)
  }
  return Effect.map(
    queue.briefly(path, read),
    Option.getOrElse(() => "")
  )
}

const parseRecorded = (text: string): Exited["recorded"] => {
  const message = text === "" ? undefined : Option.getOrUndefined(decodeErrorFile(text))?.message
  if (typeof message === "string") return { summary: cutSummary(message), traceback: "" }
  return (
    message && { summary: cutSummary(message.message), traceback: cutTraceback(message.extraInfo?.py_callstack ?? "") }
  )
}

/** The lines as a terminal would have left them: a progress bar's redrawings are dropped. */
const linesOf = (text: string): ReadonlyArray<string> =>
  text.trim() === ""
    ? []
    : text
        .trimEnd()
        .split(/\r*\n/)
        .map((line) => line.slice(line.lastIndexOf("\r") + 1).slice(0, lastLineLength))

const unprefixed = (line: string) => line.replace(/^\[rank\d+\]: ?/, "")

/** The last lines. Where they begin inside a traceback, they reach back for the user's frames in the rest of it. */
const lastLines = (lines: ReadonlyArray<string>, count: number): ReadonlyArray<string> => {
  let cut = Math.max(0, lines.length - count)
  while (lines.slice(cut).join("\n").length > lastOutputLength) cut++
  const inside = (line: string) => /^ {2}/.test(unprefixed(line))
  const last = lines.slice(cut)
  if (!inside(last[0] ?? "")) return last
  const before = lines.findLastIndex((line, index) => index < cut && !inside(line))
  const start = [before, before + 1].find((at) => lines[at]?.includes("Traceback (most recent call last)"))
  return start === undefined ? last : [...shorten(lines.slice(start, cut).map(unprefixed), lastLineCount), ...last]
}

/** The stacks of C++ and of the fault handler follow a process's last words, and would push them out. */
const withoutDumps = (lines: ReadonlyArray<string>) =>
  lines.filter((line) => !/^(\[rank\d+\]: ?)?frame #\d+: /.test(line) && !isDumpLine(line))

/** What an ended rank left behind. */
export const gatherEvidence = (
  status: ExitStatus,
  files: RankFiles,
  tails: { readonly stdout: string; readonly stderr: string },
  errorFile: string
): Pick<Exited, "lastOutput" | "recorded" | "stack"> => {
  const errors = lastLines(withoutDumps(linesOf(tails.stderr)), lastLineCount)
  // Standard error may hold only an old warning, where the rank's last words went to standard output.
  const room = errors.length === 0 ? lastLineCount : Math.min(3, Math.max(0, lastLineCount - errors.length))
  const lastOutput = [...lastLines(linesOf(tails.stdout), room), ...errors].join("\n")
  if (status.code === 0) return { lastOutput }
  const recorded = parseRecorded(errorFile)
  // A script that turns faulthandler on by itself, as `@record` does, points it at standard error.
  const stack = fatalStack(readEvidence(files.fault)) ?? fatalStack(tails.stderr)
  return { lastOutput, ...(recorded && { recorded }), ...(stack && { stack: cutTraceback(stack) }) }
}
