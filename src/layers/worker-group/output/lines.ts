/** Hands the text of worker processes to the application, line by line. */
import { Writable } from "node:stream"
import { StringDecoder } from "node:string_decoder"
import * as Cause from "effect/Cause"
import type * as Duration from "effect/Duration"
import * as Effect from "effect/Effect"
import * as FiberSet from "effect/FiberSet"
import type { Output, OutputLine } from "../spec/options.js"

/** A longer line comes in pieces. */
const maxLineLength = 64 * 1024

/** Opens a stream for what one rank writes to one of its own. It must be ended. */
export type OpenLines = (source: Omit<OutputLine, "line">) => Writable

const toLogger = ({ line, ...source }: OutputLine) => Effect.annotateLogs(Effect.logInfo(line), source)

/** What a terminal would show in the end: a progress bar draws over its line. */
const lastDrawn = (line: string) => line.slice(line.slice(0, -1).lastIndexOf("\r") + 1)

/** Closing the scope waits, for `patience` at most, until the lines have been taken. */
export const makeLines = Effect.fnUntraced(function* (
  output: Exclude<Output, "inherit" | "discard">,
  patience: Duration.DurationInput,
  warn: (message: string) => void
) {
  const handle = output === "logger" ? toLogger : output
  const fork = yield* FiberSet.makeRuntime()
  const taken = yield* Effect.makeLatch(true)
  let open = 0
  yield* Effect.addFinalizer(() =>
    Effect.interruptible(taken.await).pipe(
      Effect.timeout(patience),
      Effect.catchAll(() => Effect.logWarning("output had not taken the workers' last lines when the job ended"))
    )
  )

  const deliver = (line: OutputLine) =>
    Effect.suspend(() => {
      const handled = handle(line)
      return Effect.isEffect(handled) ? handled : Effect.void
    }).pipe(
      Effect.catchAllDefect((defect) =>
        Effect.sync(() => warn(`output failed on a line: ${Cause.pretty(Cause.die(defect))}`))
      )
    )

  const openLines: OpenLines = (source) => {
    const decoder = new StringDecoder("utf8")
    let held = ""
    const pass = (lines: ReadonlyArray<string>, done: () => void) => {
      const each = (line: string) => deliver({ ...source, line: lastDrawn(line).replace(/\r$/, "") })
      fork(Effect.interruptible(Effect.forEach(lines, each, { discard: true }))).addObserver(() => done())
    }
    open++
    taken.unsafeClose()
    return new Writable({
      write: (chunk: Buffer, _encoding, done) => {
        const lines = (held + decoder.write(chunk)).split("\n")
        held = lastDrawn(lines.pop() ?? "")
        if (held.length >= maxLineLength) [lines[lines.length], held] = [held, ""]
        pass(lines, done)
      },
      final: (done) => pass([held + decoder.end()].filter(Boolean), done)
    }).on("close", () => --open === 0 && taken.unsafeOpen())
  }
  return openLines
})
