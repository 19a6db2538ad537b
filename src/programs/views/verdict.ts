/** The verdict as a person reads it: the cause, its evidence, the casualties, and where to look next. */
import { join, relative } from "node:path"
import { formatRanks } from "../../errors/format.js"
import type { JobError } from "../../errors/job.js"
import { shorten } from "../../errors/shorten.js"
import { blamedFirst } from "../../errors/stacks.js"
import type { SharedStack } from "../../services/Attempt.js"
import { clip, type Paint, safeLine, safeText } from "./terminal.js"

/** The limits that keep a verdict on one screen. The run folder has all the rest. */
const limits = { headline: 600, width: 200, traceback: 24, stack: 12, output: 10, stacks: 3 }

/** At most `limit` indented lines of the text, safe for a terminal. */
const excerpt = (text: string, limit: number, summary?: string): ReadonlyArray<string> => {
  const lines = safeText(text)
    .split("\n")
    .filter((line) => line.trim() !== "")
  return shorten(lines, limit, summary).map((line) => `    ${clip(line.trimEnd(), limits.width)}`)
}

const titled = (title: string, lines: ReadonlyArray<string>) => (lines.length === 0 ? [] : [`  ${title}`, ...lines])

/** Stacks that ranks share, the blamed ranks' first. */
export const renderStacks = (
  stacks: ReadonlyArray<SharedStack>,
  blamed: ReadonlyArray<number>
): ReadonlyArray<string> => {
  const others = stacks.length - limits.stacks
  return blamedFirst(stacks, blamed)
    .slice(0, limits.stacks)
    .flatMap(({ ranks, stack }) =>
      titled(`Stack of ${clip(formatRanks(ranks), limits.width)}:`, excerpt(stack, limits.stack))
    )
    .concat(others > 0 ? [`  [${others} more ${others === 1 ? "stack" : "stacks"} left out]`] : [])
}

const evidence = (error: JobError): ReadonlyArray<string> => {
  if (error._tag === "UserExceptionWithTraceback") return excerpt(error.traceback, limits.traceback, error.summary)
  if (error._tag !== "WorkerExitedError") return []
  return error.lastStack
    ? excerpt(error.lastStack, limits.traceback)
    : titled("Its last output:", excerpt(error.lastOutput, limits.output))
}

/** A path relative to the working folder, if it lies inside that. */
export const displayPath = (path: string): string => {
  const near = relative(process.cwd(), path)
  return safeLine(near === "" || near.startsWith("..") ? path : near)
}

/** The folder of an attempt's logs, or of one rank's. */
export const logsOf = (runDir: string, attempt: number, rank?: number): string =>
  join(runDir, `attempt_${attempt}`, `${rank ?? ""}`)

export interface Failure {
  readonly error: JobError
  readonly casualties?: ReadonlyArray<number> | undefined
  readonly stacks?: ReadonlyArray<SharedStack> | undefined
  readonly notes?: ReadonlyArray<string> | undefined
}

/** The error's message on one line, safe for a terminal. */
export const renderCause = (error: JobError): string => safeLine(error.message, limits.headline)

export const renderNotes = (notes: ReadonlyArray<string>): ReadonlyArray<string> =>
  notes.map((note) => `  ${safeLine(note, limits.headline)}`)

/** The indented lines of a verdict. Workers' text in them is safe for a terminal. */
export const renderFailure = (failure: Failure, logs: string, paint: Paint): ReadonlyArray<string> => {
  const { casualties = [], error, notes = [], stacks = [] } = failure
  return [
    `  ${paint("bold", renderCause(error))}`,
    ...evidence(error),
    ...renderStacks(stacks, error.ranks),
    ...renderNotes(notes),
    ...(casualties.length === 0 ? [] : [`  Casualties: ${clip(formatRanks(casualties), limits.width)}`]),
    `  Logs: ${displayPath(logs)}`
  ]
}
