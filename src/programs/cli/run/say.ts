/** Regroup's own lines on standard error. */
import { fstatSync } from "node:fs"
import * as Effect from "effect/Effect"
import { consoleStreams } from "../../../layers/platform/console.js"
import { endOpenLine } from "../../../layers/worker-group/output/capture.js"
import { paintFor } from "../../views/terminal.js"
import { warning } from "./console.js"

let timed: boolean | undefined

/** Under Slurm a pipe leads to the job's file. */
const isTimed = () => {
  timed ??= fstatSync(2).isFile() || (process.env.SLURM_JOB_ID !== undefined && !process.stderr.isTTY)
  return timed
}

const localTime = (at: number) =>
  new Date(at - new Date(at).getTimezoneOffset() * 60_000).toISOString().slice(0, 19).replace("T", " ")

/** The time goes last, so that each line still begins with `regroup:`. */
export const say = (lines: ReadonlyArray<string>): Effect.Effect<void> =>
  Effect.map(Effect.clock, (clock) => {
    if (lines.length === 0) return
    const text = `${lines.join("\n")}\n`
    endOpenLine()
    consoleStreams().stderr.write(
      isTimed() ? text.replace(/^regroup: .*/gm, `$& [${localTime(clock.unsafeCurrentTimeMillis())}]`) : text
    )
  })

export const warn = (message: string): Effect.Effect<void> => say([warning(message, paintFor(process.stderr))])
