/* Finds a Python or Node exception in what a process printed. */
import type { Exception } from "./signatures.js"

/** More lines than this after a traceback mean that the program handled the exception and went on. */
const linesAfterTraceback = 3

const pythonGroup = (lines: ReadonlyArray<string>, linesAfter: number): Exception | undefined => {
  const end = lines.findLastIndex((line) => /^ +\+-{20,}$/.test(line))
  const start = lines.findLastIndex((line) => line.startsWith("  + Exception Group Traceback"))
  const summary = lines.find((line, index) => index > start && /^ {2}\| \S/.test(line))?.slice(4)
  if (start < 0 || end < start || summary === undefined || lines.length - end - 1 > linesAfter) return undefined
  return { summary, traceback: lines.slice(start, end + 1).join("\n") }
}

const pythonException = (lines: ReadonlyArray<string>, linesAfter: number): Exception | undefined => {
  const lastFrame = lines.findLastIndex((line) => /^ {2}File ".*", line \d+/.test(line))
  if (lastFrame < 0) return undefined
  const end = lines.findIndex((line, index) => index > lastFrame && /^\S/.test(line))
  const summary = lines[end]
  if (summary === undefined || !/^[\w.]+(:|$)/.test(summary) || lines.length - end - 1 > linesAfter) return undefined
  const header = lines.findLastIndex(
    (line, index) => index < lastFrame && /^(Original )?Traceback \(most recent/.test(line)
  )
  return { summary, traceback: lines.slice(header < 0 ? lastFrame : header).join("\n") }
}

const nodeException = (lines: ReadonlyArray<string>): Exception | undefined => {
  if (!/^Node\.js v\d/.test(lines.at(-1) ?? "")) return undefined
  const start = lines.findLastIndex((line, index) => /^\S/.test(line) && /^ {4}at /.test(lines[index + 1] ?? ""))
  const summary = lines[start]
  return summary === undefined ? undefined : { summary, traceback: lines.slice(start, -1).join("\n").trimEnd() }
}

/** The uncaught exception with which a worker's output ends, for workers that cannot report one themselves. */
export const exceptionIn = (output: string, linesAfter = linesAfterTraceback): Exception | undefined => {
  const lines = output
    .trimEnd()
    .split(/\r?\n/)
    .map((line) => line.replace(/^\[rank\d+\]: ?/, ""))
  return pythonGroup(lines, linesAfter) ?? pythonException(lines, linesAfter) ?? nodeException(lines)
}
